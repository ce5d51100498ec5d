//! Converts parsed rows into a batch that the service can ingest.

use clicktally_engine::Batch;

use crate::formats::Parsed;

impl Parsed {
    /// Moves the events, the rejected rows and the warnings into `batch`.
    pub fn add_to(self, batch: &mut Batch) {
        batch.events.extend(self.events.into_iter().map(|(_, records)| records));
        batch.warnings.extend(self.warnings.iter());
        self.rejects.into_iter().for_each(|letter| batch.reject(letter));
    }
}
