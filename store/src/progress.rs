//! How long-running work tells a person what it is doing. The command line decides how it looks.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Bytes,
    Items,
}

pub trait Progress: Send + Sync {
    /// Starts a task, which ends when it is dropped. A `total` of zero means "unknown".
    fn task(&self, label: &str, total: u64, unit: Unit) -> Box<dyn Task>;

    fn warn(&self, message: &str);

    /// Detail that is shown only on request.
    fn detail(&self, message: &str);
}

pub trait Task: Send + Sync {
    fn advance(&self, amount: u64);
}

/// Shows nothing.
pub struct Silent;

impl Progress for Silent {
    fn task(&self, _: &str, _: u64, _: Unit) -> Box<dyn Task> {
        Box::new(Silent)
    }

    fn warn(&self, _: &str) {}

    fn detail(&self, _: &str) {}
}

impl Task for Silent {
    fn advance(&self, _: u64) {}
}
