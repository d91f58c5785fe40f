//! The layers of one generation, and what they add up to.

use anyhow::Result;
use kbuild_store::Digest;

use super::state::{Record, StateDirectory};
use crate::config::{Config, Layer};

/// What a node is asked to hold.
#[derive(Clone)]
pub struct Layers {
    pub pool: Config,
    pub host: Option<Config>,
}

impl Layers {
    pub(crate) fn ids(&self) -> (Digest, Option<Digest>) {
        (self.pool.id(), self.host.as_ref().map(Config::id))
    }
}

pub struct Goal {
    pub layers: Layers,
    /// The one-way changes of later generations, which going back to this one left in place.
    pub kept: Option<Config>,
    pub merged: Layer,
}

impl Goal {
    pub fn new(layers: Layers, kept: Option<Config>) -> Result<Self> {
        let mut merged = Layer::default().under(layers.pool.layer())?;
        for upper in layers.host.iter().chain(&kept) {
            merged = merged.under(upper.layer())?;
        }
        Ok(Self {
            layers,
            kept,
            merged,
        })
    }

    /// Before the first generation, a node is asked to hold nothing.
    pub fn of(record: Option<&Record>, directory: &StateDirectory) -> Result<Self> {
        let Some(record) = record else {
            let pool = Config::parse(Layer::default().pack()?)?;
            return Self::new(Layers { pool, host: None }, None);
        };
        let generation = &record.generation;
        let load = |id: Digest| directory.config(&id, generation.number);
        let layers = Layers {
            pool: load(generation.config)?,
            host: generation.host_config.map(load).transpose()?,
        };
        Self::new(layers, record.kept.map(load).transpose()?)
    }

    /// These layers, with the one-way entries as `later` has them.
    pub fn keeping_one_way(self, later: &Layer) -> Result<Self> {
        let earlier = Self::new(self.layers, None)?;
        let mut kept = Layer::default();
        for (path, entry) in later.entries.iter().chain(&earlier.merged.entries) {
            let now = later.entries.get(path);
            if entry.effects.one_way && now != earlier.merged.entries.get(path) {
                match now {
                    Some(now) => kept.entries.extend([(path.clone(), now.clone())]),
                    None => kept.omit.entries.extend([path.clone()]),
                }
            }
        }
        let kept = (!kept.is_empty()).then(|| Config::parse(kept.pack()?));
        Self::new(earlier.layers, kept.transpose()?)
    }

    pub fn ids(&self) -> (Digest, Option<Digest>) {
        self.layers.ids()
    }

    pub fn is(&self, record: &Record) -> bool {
        self.ids() == (record.generation.config, record.generation.host_config)
            && self.kept.as_ref().map(Config::id) == record.kept
    }

    pub fn configs(&self) -> impl Iterator<Item = &Config> {
        let uppers = self.layers.host.iter().chain(&self.kept);
        std::iter::once(&self.layers.pool).chain(uppers)
    }
}
