//! The handle through which one operator and the runtime share that operator's state.

use std::cell::{RefCell, RefMut};
use std::io;
use std::rc::Rc;

use timely::dataflow::operators::InputCapability;

use crate::model::Time;

/// The state of one operator on one worker. Give each operator a new one, from `Shared::default()`.
#[derive(Default)]
pub struct Shared<S>(Rc<RefCell<(S, Option<io::Error>)>>);

impl<S> Shared<S> {
    pub(crate) fn new(state: S) -> Self {
        Self(Rc::new(RefCell::new((state, None))))
    }

    pub(crate) fn get(&self) -> RefMut<'_, S> {
        RefMut::map(self.0.borrow_mut(), |(state, _)| state)
    }

    /// Returns and clears the store error that left this step's output incomplete, if there was one.
    pub(crate) fn take_error(&self) -> io::Result<()> {
        self.0.borrow_mut().1.take().map_or(Ok(()), Err)
    }

    pub(super) fn share(&self) -> Self {
        Self(Rc::clone(&self.0))
    }

    /// Runs `work`, which may read the store. A timely operator cannot return an error, so the first error is saved for
    /// [`Self::take_error`] and later work is skipped.
    pub(super) fn try_run(&self, work: impl FnOnce(&mut S) -> io::Result<()>) {
        let (state, error) = &mut *self.0.borrow_mut();
        if error.is_none() {
            *error = work(state).err();
        }
    }
}

/// Returns a message's timestamp. Panics if the operator is still working on a different timestamp, given as `open`.
pub(super) fn time_of(capability: &InputCapability<Time>, open: Option<Time>) -> Time {
    let time = *capability.least().expect("a message has a time");
    assert!(open.is_none_or(|open| open == time), "a tuned operator takes one time at a time");
    time
}
