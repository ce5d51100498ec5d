//! A simulated process's requests to the object store, which may be slow, fail, or fail after doing their work.

use std::collections::BTreeMap;
use std::ops::{Bound, Range};
use std::time::Duration;

use bytes::Bytes;

use super::process::Process;
use crate::env::interfaces::ObjectStore;
use crate::env::location::ArchiveError;

/// The number of objects in one page of a listing. The store may change between two pages.
const PAGE_OBJECTS: usize = 4;
/// How long a request hangs at most, while its server is cut off.
const LONGEST_HANG: Duration = Duration::from_secs(10);
/// How long after its failure a create may still reach the store.
const LONGEST_FLIGHT_MS: usize = 20_000;

impl Process {
    fn request<T>(
        &self,
        (what, path): (&str, &str),
        timeout: Duration,
        work: impl FnOnce(&mut BTreeMap<String, Vec<u8>>) -> Option<T>,
    ) -> Result<T, ArchiveError> {
        let delay = self.world.lock().faults.store_delay;
        if self.is_cut_off() {
            self.take_time(LONGEST_HANG, timeout);
            return Err(ArchiveError::Silent(timeout.as_secs()));
        }
        let is_late = self.take_time(delay, timeout) > timeout || self.is_cut_off();
        let mut world = if matches!(what, "put" | "create" | "delete") {
            self.begin_change()?
        } else {
            self.world.lock()
        };
        world.record(what, path);
        world.land_late_creates();
        let probability = world.faults.store_fails;
        if is_late || world.random.chance(probability) {
            if world.random.chance(0.5) {
                work(&mut world.objects);
            }
            let failure = object_store::Error::Generic { store: "simulated", source: "it failed".into() };
            return Err(if is_late { ArchiveError::Silent(timeout.as_secs()) } else { failure.into() });
        }
        let missing = || object_store::Error::NotFound { path: path.into(), source: "no such object".into() };
        Ok(work(&mut world.objects).ok_or_else(missing)?)
    }
}

impl ObjectStore for Process {
    fn put(&self, path: &str, bytes: Vec<u8>, timeout: Duration) -> Result<(), ArchiveError> {
        self.request(("put", path), timeout, |objects| Some(objects.insert(path.into(), bytes))).map(drop)
    }

    fn get(&self, path: &str, range: Range<u64>, timeout: Duration) -> Result<Bytes, ArchiveError> {
        let range = range.start as usize..range.end as usize;
        self.request(("get", path), timeout, |objects| Some(objects.get(path)?.get(range)?.to_vec().into()))
    }

    fn create(&self, path: &str, bytes: Bytes, timeout: Duration) -> Result<bool, ArchiveError> {
        let outcome = self.request(("create", path), timeout, |objects| {
            let is_absent = !objects.contains_key(path);
            objects.entry(path.into()).or_insert_with(|| bytes.to_vec());
            Some(is_absent)
        });
        let world = &mut *self.world.lock();
        if outcome.is_err() && world.random.chance(0.3) {
            let lands_at = world.time + Duration::from_millis(world.random.below(LONGEST_FLIGHT_MS) as u64);
            world.in_flight.push((lands_at, path.into(), bytes.into()));
        }
        outcome
    }

    fn get_whole(&self, path: &str, timeout: Duration) -> Result<Bytes, ArchiveError> {
        self.request(("get", path), timeout, |objects| Some(objects.get(path)?.clone().into()))
    }

    fn delete(&self, path: &str, timeout: Duration) -> Result<(), ArchiveError> {
        self.request(("delete", path), timeout, |objects| objects.remove(path)).map(drop)
    }

    fn list(&self, folder: &str, timeout: Duration) -> Result<Vec<(String, u64)>, ArchiveError> {
        let (prefix, mut all) = (format!("{folder}/"), Vec::<(String, u64)>::new());
        loop {
            let after = Bound::Excluded(all.last().map_or(&prefix, |(path, _)| path).clone());
            let page: Vec<_> = self.request(("list", folder), timeout, |objects| {
                let rest = objects
                    .range((after, Bound::Unbounded))
                    .take_while(|(path, _)| path.starts_with(&prefix));
                Some(
                    rest.take(PAGE_OBJECTS).map(|(path, bytes)| (path.clone(), bytes.len() as u64)).collect(),
                )
            })?;
            let is_last = page.len() < PAGE_OBJECTS;
            all.extend(page);
            if is_last {
                return Ok(all);
            }
        }
    }
}
