//! Hands parsed rows to a service.

use clicktally_engine::Batch;

use crate::formats::Parsed;

impl Parsed {
    /// Adds the events, the rejected rows and any warnings to a batch for a service.
    pub fn add_to(self, batch: &mut Batch) {
        batch.events.extend(self.events.into_iter().map(|(_, records)| records));
        batch.warnings.extend(self.warnings.iter());
        self.rejects.into_iter().for_each(|letter| batch.reject(letter));
    }
}
