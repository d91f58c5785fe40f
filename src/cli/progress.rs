//! Progress as bars on a terminal, and as plain lines elsewhere.

use std::time::Duration;

use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use kbuild_store::{Progress, Silent, Task, Unit};

use super::output;

pub struct Reporter {
    bars: MultiProgress,
    is_verbose: bool,
}

impl Reporter {
    pub fn new(is_verbose: bool) -> Self {
        Self {
            bars: MultiProgress::new(),
            is_verbose,
        }
    }

    pub fn bars(&self) -> &MultiProgress {
        &self.bars
    }
}

impl Progress for Reporter {
    fn task(&self, label: &str, total: u64, unit: Unit) -> Box<dyn Task> {
        if self.bars.is_hidden() {
            output::note(&match unit {
                Unit::Bytes if total > 0 => format!("{label} ({})", HumanBytes(total)),
                _ => label.to_owned(),
            });
            return Box::new(Silent);
        }
        let template = match unit {
            _ if total == 0 => "{spinner} {msg}",
            Unit::Bytes => "{spinner} {msg:36} [{bar:24}] {bytes}/{total_bytes}",
            Unit::Items => "{spinner} {msg:36} [{bar:24}] {pos}/{len}",
        };
        let style = ProgressStyle::with_template(template).expect("the templates are valid");
        let bar = self.bars.add(
            ProgressBar::new(total)
                .with_style(style.progress_chars("=> "))
                .with_message(label.to_owned())
                .with_finish(ProgressFinish::AndClear),
        );
        bar.enable_steady_tick(Duration::from_millis(100));
        Box::new(Bar(bar))
    }

    fn warn(&self, message: &str) {
        self.bars.suspend(|| output::warning(message));
    }

    fn detail(&self, message: &str) {
        if self.is_verbose {
            self.bars.suspend(|| output::note(message));
        }
    }
}

struct Bar(ProgressBar);

impl Task for Bar {
    fn advance(&self, amount: u64) {
        self.0.inc(amount);
    }
}
