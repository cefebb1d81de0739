//! All the state of one owner, as of one moment.

use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::store::{Pin, owner_range};
use super::{StateTableId, Store, record};
use crate::Result;

/// It stays as it is while the store goes on.
pub struct OwnedState {
    pin: Pin,
    owner: u32,
}

impl OwnedState {
    /// What `owner` has now.
    pub fn pin(store: &Arc<Store>, owner: u32) -> Result<Self> {
        Ok(Self { pin: Pin::new(store)?, owner })
    }

    /// A record of its table `number`.
    pub fn record<T: DeserializeOwned>(&self, number: u32, key: &[u8]) -> Result<Option<T>> {
        self.pin.view(|view| record::get_in(view, StateTableId { owner: self.owner, number }, key))
    }

    /// Visits each stored key and value, in order.
    pub fn for_each(&self, mut visit: impl FnMut(&[u8], &[u8]) -> Result<()>) -> Result<()> {
        self.pin
            .view(|view| view.scan(owner_range(self.owner), |key, value| visit(key, value).map(|()| true)))
    }
}
