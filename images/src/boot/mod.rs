//! What firmware starts: the kernel's module indexes, the initrd and the unified kernel image.

mod glob;
pub mod initrd;
pub mod installer;
pub mod modules;
pub mod uki;

#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
