//! Keeps compiled patterns between batches.

use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use parking_lot::Mutex;

const MAX_IDLE: usize = 32;

/// A pattern is taken out of the pool while it is used, so workers do not share its scratch space.
pub(super) struct Pool<T> {
    idle: Mutex<Vec<(String, T)>>,
    compile: fn(&str) -> Result<T, String>,
}

impl<T> Pool<T> {
    pub(super) fn new(compile: fn(&str) -> Result<T, String>) -> Self {
        Self { idle: Mutex::default(), compile }
    }

    pub(super) fn lease(&self) -> Lease<'_, T> {
        Lease { pool: self, current: None }
    }
}

/// Holds the last pattern that it was asked for.
pub(super) struct Lease<'a, T> {
    pool: &'a Pool<T>,
    current: Option<(String, T)>,
}

impl<T> Lease<'_, T> {
    pub(super) fn get(&mut self, pattern: &str) -> Result<&mut T> {
        if self.current.as_ref().is_some_and(|(written, _)| written != pattern) {
            self.give_back();
        }
        match &mut self.current {
            Some((_, compiled)) => Ok(compiled),
            current => {
                let pooled = self.pool.idle.lock().extract_if(.., |(written, _)| written == pattern).next();
                let compile = || (self.pool.compile)(pattern).map(|compiled| (pattern.to_owned(), compiled));
                Ok(&mut current
                    .insert(pooled.map_or_else(compile, Ok).map_err(|why| exec_datafusion_err!("{why}"))?)
                    .1)
            }
        }
    }

    fn give_back(&mut self) {
        let mut idle = self.pool.idle.lock();
        idle.extend(self.current.take());
        if idle.len() > MAX_IDLE {
            idle.remove(0);
        }
    }
}

impl<T> Drop for Lease<'_, T> {
    fn drop(&mut self) {
        self.give_back();
    }
}
