//! Reads the shared log's objects in order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::error::SharedLogError;
use super::object::{Header, Object, Position};
use super::store::Store;
use crate::env::{self, Thread};

/// The most objects that are requested at once.
const MAX_AHEAD: usize = 16;
/// Roughly the most bytes that are requested at once.
const AHEAD_BYTES: usize = 16 << 20;

pub(crate) struct Reader {
    pub(crate) store: Arc<Store>,
    /// The position of the next object that [`Self::next`] returns.
    pub(crate) position: Position,
    /// The header of the object before that.
    pub(crate) last: Option<Header>,
    fetched: VecDeque<Object>,
    /// How many objects in a row have been found without reaching the end of the log.
    found: usize,
    last_bytes: usize,
}

impl Reader {
    /// Starts after the epoch `last_epoch`.
    pub(crate) fn new(store: Arc<Store>, last_epoch: u64) -> Self {
        let position = Position { epoch: last_epoch + 1, index: 0 };
        Self { store, position, last: None, fetched: VecDeque::new(), found: 0, last_bytes: 0 }
    }

    /// Finds the header of the last epoch, which names the writer, if no object has been read and the store has that one.
    pub(crate) fn recall(&mut self) {
        if let (None, Some(before)) = (&self.last, self.position.epoch.checked_sub(2)) {
            let mut earlier = Self::new(Arc::clone(&self.store), before);
            while earlier.position != self.position && matches!(earlier.next(), Ok(Some(_))) {}
            self.last = earlier.last.filter(|_| earlier.position == self.position);
        }
    }

    /// Returns the next object, or `None` at the end of the log.
    pub(crate) fn next(&mut self) -> Result<Option<Object>, SharedLogError> {
        if self.fetched.is_empty() {
            self.fetch()?;
        }
        let Some(object) = self.fetched.pop_front() else { return Ok(None) };
        (self.position, self.last_bytes) = (self.position.after(object.header.kind), object.size_bytes);
        self.last = Some(object.header.clone());
        Ok(Some(object))
    }

    /// Requests the next object and, if the reader is behind, those that most likely follow. One request at a time could
    /// never catch up with a busy writer, which takes one round trip for each object too.
    fn fetch(&mut self) -> Result<(), SharedLogError> {
        let count = (self.found / 2).min(AHEAD_BYTES / (self.last_bytes + 1)).clamp(1, MAX_AHEAD) as u64;
        let longer = Duration::from_millis(self.last.as_ref().map_or(0, |header| header.patience_ms));
        let guess = |ahead| match self.position {
            Position { epoch, index: 0 } => Position { epoch: epoch + ahead, index: 0 },
            Position { epoch, index } => Position { epoch, index: index + ahead },
        };
        let (guesses, answers) = (Vec::from_iter((1..count).map(guess)), Arc::new(Mutex::new(Vec::new())));
        let start = |position: Position| {
            let (store, answers) = (Arc::clone(&self.store), Arc::clone(&answers));
            let read = move || {
                let answer = store.read(position, longer);
                answers.lock().push((position, answer));
            };
            env::spawn("log-fetcher", read).ok()
        };
        let threads = Vec::from_iter(guesses.into_iter().map_while(start));
        let first = self.store.read(self.position, longer);
        threads.into_iter().for_each(Thread::join);

        let (mut next, mut position, mut answers) = (first?, self.position, answers.lock());
        while let Some(object) = next {
            position = position.after(object.header.kind);
            self.fetched.push_back(object);
            self.found += 1;
            // A guess that was wrong or has failed is requested again in its turn.
            match answers.iter().position(|(at, _)| *at == position).map(|index| answers.swap_remove(index).1)
            {
                Some(Ok(answer)) => next = answer,
                _ => return Ok(()),
            }
        }
        self.found = 0;
        Ok(())
    }
}
