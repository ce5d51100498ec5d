//! Finds and runs the outside programs that tests need, and reserves ports for them. A program that is not on the PATH
//! is installed from conda-forge, once.

use std::fs::File;

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

pub(crate) fn find(name: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?).map(|it| it.join(name)).find(|it| it.is_file())
}

pub(crate) fn is_root() -> bool {
    Command::new("id").arg("-u").output().unwrap().stdout == b"0\n"
}

/// Returns the path of the program `name`, installing the conda-forge `package` if it is not on the PATH.
pub(crate) fn program(package: &str, name: &str) -> PathBuf {
    if let Some(found) = find(name) {
        return found;
    }
    let prefix = install_once(package, |prefix| {
        let installer = ["micromamba", "mamba", "conda"].into_iter().find_map(find);
        let mut command = Command::new(
            installer.unwrap_or_else(|| panic!("put {name} on the PATH, or micromamba to install it")),
        );
        command.args([
            "create",
            "--yes",
            "--quiet",
            "--override-channels",
            "--channel",
            "conda-forge",
            package,
        ]);
        command.arg("--prefix").arg(prefix);
        command
    });
    prefix.join("bin").join(name)
}

/// Returns the folder of a package, having first run the command that installs it there if no test has yet.
pub(crate) fn install_once(package: &str, installer: impl FnOnce(&Path) -> Command) -> PathBuf {
    // Root runs PostgreSQL as another user, who could not reach it in root's home.
    let tools = if is_root() {
        "/var/cache/clicktally-test-tools".into()
    } else {
        Path::new(env!("CARGO_TARGET_TMPDIR")).join("tools")
    };
    std::fs::create_dir_all(&tools).unwrap();
    let lock = File::create(tools.join("lock")).unwrap();
    lock.lock().unwrap();
    let (prefix, done) = (tools.join(package), tools.join(format!("{package}.done")));
    if !done.exists() {
        let _ = std::fs::remove_dir_all(&prefix);
        let output = installer(&prefix).output().unwrap();
        assert!(
            output.status.success(),
            "{package}: {}",
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
        );
        File::create(done).unwrap();
    }
    prefix
}

/// A process that is killed when it is dropped.
pub(crate) struct Daemon(pub(crate) Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Sends a signal, such as `STOP`, to a child.
pub(crate) fn signal(child: &Child, name: &str) {
    assert!(
        Command::new("sh").args(["-c", &format!("kill -{name} {}", child.id())]).status().unwrap().success()
    );
}

/// A reserved loopback port, for a server that needs a fixed port and may be restarted on it. The port is below the
/// system's ephemeral range, and a lock file keeps other tests from taking it.
pub(crate) struct Port(pub(crate) u16, #[expect(dead_code, reason = "it is held for its lock")] File);

impl Port {
    pub(crate) fn free() -> Self {
        let take = |port| {
            let lock =
                File::create(Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("port-{port}"))).ok()?;
            (lock.try_lock().is_ok() && TcpListener::bind(("127.0.0.1", port)).is_ok())
                .then_some(Self(port, lock))
        };
        (21_000..22_000).find_map(take).unwrap()
    }
}

impl std::fmt::Display for Port {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "127.0.0.1:{}", self.0)
    }
}

/// Waits until a server accepts connections on a port. `log` gives the server's own account if it never does.
pub(crate) fn wait_for_port(port: &Port, log: impl Fn() -> String) {
    let start = std::time::Instant::now();
    while std::net::TcpStream::connect(port.to_string()).is_err() {
        assert!(start.elapsed().as_secs() < 90, "the server did not start: {}", log());
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
}

/// Returns a Python that has Confluent's serializers, `protoc`, and writers of Avro and Parquet files.
pub(crate) fn python() -> PathBuf {
    let prefix = install_once("serializers", |prefix| {
        let packages = "confluent-kafka[avro,protobuf,json,schemaregistry]==2.16.2 grpcio-tools pyarrow";
        let mut command = Command::new("sh");
        command
            .args(["-fc", r#"python3 -m venv "$0" && "$0/bin/pip" install --quiet $1"#])
            .arg(prefix)
            .arg(packages);
        command
    });
    prefix.join("bin/python")
}
