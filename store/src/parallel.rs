//! A work queue on all cores.

use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::prelude::*;

/// Maps `items` in parallel, starting them strictly in the order given.
///
/// Callers put the longest job first; `par_iter` would split the list in halves and could leave
/// that job for last. After a failure no further item starts.
pub fn map_in_order<T: Sync, R: Send, E: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    let next = AtomicUsize::new(0);
    let mut done: Vec<(usize, Result<R, E>)> = (0..rayon::current_num_threads())
        .into_par_iter()
        .flat_map_iter(|_| {
            std::iter::from_fn(|| {
                let index = next.fetch_add(1, Ordering::Relaxed);
                let result = work(items.get(index)?);
                if result.is_err() {
                    next.store(items.len(), Ordering::Relaxed);
                }
                Some((index, result))
            })
        })
        .collect();
    done.sort_by_key(|(index, _)| *index);
    done.into_iter().map(|(_, result)| result).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_order_and_reports_the_first_failure() {
        let items: Vec<u32> = (0..500).collect();
        let doubled = map_in_order(&items, |n| Ok::<_, u32>(n * 2)).unwrap();
        assert_eq!(doubled, (0..500).map(|n| n * 2).collect::<Vec<_>>());
        let failed = map_in_order(&items, |&n| if n >= 7 { Err(n) } else { Ok(n) });
        assert_eq!(failed, Err(7));
    }
}
