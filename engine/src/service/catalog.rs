//! Changes the catalog. Only the ads whose rows change are logged, as a patch.

use super::api::Service;
use super::receipt::{Receipt, Unavailable};
use super::request::{CatalogRequest, Work};

impl Service {
    /// Changes the catalog in an epoch of its own, or previews the change. Blocks until that is visible.
    pub fn change_catalog(
        &self,
        request: CatalogRequest,
        by: Option<String>,
    ) -> Result<Receipt, Unavailable> {
        // The sequencer compares the request with the published catalog, so one change is under way at a time.
        let _alone = crate::env::lock(&self.cataloguing);
        self.write_as(by, 0, Work::Catalog(request))?.wait()
    }
}
