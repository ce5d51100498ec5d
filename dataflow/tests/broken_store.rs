//! Tests a running dataflow. As a unit test, this would make the compiler generate the code of both plans a second time.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use clicktally_dataflow::{
    Cursor, Dataflow, Event, Found, Id, Input, Keyspace, Minute, Options, PolicyState, Records,
    RetentionBounds, Store,
};

/// A store that fails or panics when it is asked for ids.
struct Broken {
    panics: bool,
}

impl Store for Broken {
    fn find_ids(&self, _: &[u64], _: &mut Found<'_>) -> io::Result<()> {
        assert!(!self.panics, "this panic is the test's");
        Err(io::Error::other("the disk is gone"))
    }

    fn days(&self, _: &Range<Minute>) -> Vec<Minute> {
        Vec::new()
    }

    fn cursor(&self, _: Keyspace, _: &Range<Minute>) -> Box<dyn Cursor + '_> {
        unreachable!("it has no days")
    }

    fn last_minute(&self) -> Option<Minute> {
        None
    }

    fn kept(&self) -> RetentionBounds {
        RetentionBounds::default()
    }
}

#[test]
fn one_worker_that_fails_stops_them_all_for_good() {
    let mut records = Records::default();
    records.push(&Event::click(Id::Text("c"), "a", 1)).unwrap();
    let input = Input { events: vec![records], ..Input::default() };
    for (panics, message) in [(false, "the disk is gone"), (true, "worker has failed")] {
        let options = Options { workers: 3, ..Options::default() };
        let mut dataflow =
            Dataflow::resume(options, Arc::new(Broken { panics }), PolicyState::default()).unwrap();
        assert!(dataflow.step(input.clone()).err().unwrap().to_string().contains(message));
        assert!(dataflow.step(Input::default()).is_err());
    }
}
