//! Finds the engines that are installed, and gives the command of each one's adapter. The adapters are part of the binary.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::ValueEnum;

use crate::bench::broker::LocalKafka;
use crate::bench::kafka_streams;

const FILES: [(&str, &str); 6] = [
    ("protocol.py", include_str!("../../../adapters/protocol.py")),
    ("semantics.sql", include_str!("../../../adapters/semantics.sql")),
    ("duckdb_adapter.py", include_str!("../../../adapters/duckdb_adapter.py")),
    ("pyflink_adapter.py", include_str!("../../../adapters/pyflink_adapter.py")),
    ("pyspark_adapter.py", include_str!("../../../adapters/pyspark_adapter.py")),
    ("pathway_adapter.py", include_str!("../../../adapters/pathway_adapter.py")),
];

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Engine {
    Tuned,
    Reference,
    Dbsp,
    Duckdb,
    Flink,
    KafkaStreamsExact,
    KafkaStreamsWindow,
    Pathway,
    Spark,
}

#[derive(Default)]
pub(super) struct Installed {
    /// Each engine's name, and its adapter's command.
    pub(super) commands: Vec<(String, String)>,
    /// For each engine that is not installed, a sentence that says how to install it.
    pub(super) missing: Vec<String>,
    kafka: Option<LocalKafka>,
}

/// Looks for the `wanted` engines, or for all. Starts a Kafka broker in `scratch` if one of them needs it.
pub(super) fn find(
    wanted: &[Engine],
    clicktally: &Path,
    pythons: &[PathBuf],
    dbsp: Option<&Path>,
    scratch: &Path,
) -> io::Result<Installed> {
    FILES.iter().try_for_each(|(name, text)| std::fs::write(scratch.join(name), text))?;
    let python = |module: &str, package: &str| {
        let test = format!("import importlib.util as u, sys; sys.exit(not u.find_spec('{module}'))");
        let found = pythons
            .iter()
            .find(|it| Command::new(it).args(["-c", &test]).output().is_ok_and(|it| it.status.success()));
        let python = found
            .ok_or(format!("No --python starts and has it. Run `pip install {package}`, or name another."))?;
        Ok(vec![text(python), text(&scratch.join(format!("{module}_adapter.py")))])
    };
    let mut installed = Installed::default();
    for engine in Engine::value_variants().iter().filter(|it| wanted.is_empty() || wanted.contains(it)) {
        let name = engine.to_possible_value().map(|it| it.get_name().to_owned()).unwrap_or_default();
        let words = match engine {
            Engine::Tuned | Engine::Reference => {
                Ok(vec![text(clicktally), "adapter".into(), "--plan".into(), name.clone()])
            }
            Engine::Dbsp => dbsp
                .map(|it| vec![text(it)])
                .ok_or("Build experiments/dbsp, and name its adapter with --dbsp.".into()),
            Engine::Duckdb => python("duckdb", "duckdb"),
            Engine::Flink => python("pyflink", "apache-flink"),
            Engine::Pathway => python("pathway", "pathway"),
            Engine::Spark => python("pyspark", "pyspark"),
            Engine::KafkaStreamsExact | Engine::KafkaStreamsWindow => {
                match installed.kafka.take().map_or_else(|| LocalKafka::start(scratch), Ok) {
                    Ok(kafka) => Ok(kafka_streams::command(
                        installed.kafka.insert(kafka),
                        scratch,
                        name.trim_start_matches("kafka-streams-"),
                    )?),
                    Err(error) => Err(format!("It needs Java 17 and Maven ({error}).")),
                }
            }
        };
        match words {
            Ok(words) => installed.commands.push((
                name,
                Vec::from_iter(words.iter().map(|it| format!("'{}'", it.replace('\'', r"'\''")))).join(" "),
            )),
            Err(how) if wanted.is_empty() => {
                installed.missing.push(format!("{name} is not installed. {how}"))
            }
            Err(how) => return Err(io::Error::other(format!("{name} is not installed. {how}"))),
        }
    }
    Ok(installed)
}

fn text(path: &Path) -> String {
    path.display().to_string()
}
