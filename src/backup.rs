//! The `backup` command: copies a running server's data folder over HTTP.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::outcome::{Error, Finished, Outcome, say};
use crate::send::{ServerArgs, warn};

#[derive(clap::Args)]
pub(crate) struct Backup {
    #[command(flatten)]
    server: ServerArgs,
    /// The folder to create, which `serve --data-dir` opens. It appears only once the copy is whole
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

impl Backup {
    pub(crate) fn run(self) -> Outcome {
        let (client, out) = (
            self.server.client()?.unhurried(),
            std::path::absolute(&self.out).map_err(Error::at(&self.out))?,
        );
        if out.is_file() || out.read_dir().is_ok_and(|mut files| files.next().is_some()) {
            return Err(Error::Usage(format!(
                "--out: {} is not empty; name a new folder",
                self.out.display()
            )));
        }
        let parent = out.parent().unwrap_or(&out);
        let new_draft = || {
            fs::create_dir_all(parent)
                .and_then(|()| tempfile::Builder::new().prefix(".backup-").tempdir_in(parent))
        };
        let mut draft = new_draft().map_err(Error::at(parent))?;
        let unpack = |body: &mut dyn Read| {
            draft = new_draft()?;
            tar::Archive::new(&mut *body).unpack(draft.path())?;
            // Only the end of the response shows that the server did not break off.
            io::copy(body, &mut io::sink()).map(drop)
        };
        let epoch = client.stream("/v1/backup", &[], unpack, warn)?;
        let finish = sync(draft.path())
            .and_then(|()| fs::rename(draft.path(), &out))
            .and_then(|()| File::open(parent)?.sync_all());
        finish.map_err(Error::at(&self.out))?;
        say(format_args!("{} has the server's data through epoch {epoch} at least", self.out.display()));
        if let Ok(location) = fs::read_to_string(out.join("archive-location")) {
            warn(&format!("the raw archive stays at {}, and is not in the backup", location.trim_end()));
        }
        Ok(Finished::Clean)
    }
}

/// Makes a file durable, or a folder and all that is in it.
fn sync(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        path.read_dir()?.try_for_each(|entry| sync(&entry?.path()))?;
    }
    File::open(path)?.sync_all()
}
