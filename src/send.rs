//! The `send` and `correct` commands. Both parse files on the client, applying the reading flags, and send the rows on
//! as normalized JSON lines.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use clicktally_connectors::kafka::{Brokers, Producer};
use clicktally_connectors::{
    Client, Epochs, ReadingFlags, ServerFields, is_plain_name, parse_duration, read_diff, read_events,
};
use clicktally_dataflow::WarningKind;

use crate::feeds::PropertyArgs;
use crate::flags::{ReadingArgs, one_source, sources};
use crate::outcome::{Error, Finished, Outcome, say};
use crate::progress::Progress;
use crate::summary::{Summary, count};

/// The approximate size of each request's body.
const BODY_BYTES: usize = 1 << 19;

#[derive(clap::Args)]
pub(crate) struct ServerArgs {
    /// The server, such as http://127.0.0.1:8080
    #[arg(long, env = "CLICKTALLY_URL")]
    url: Option<String>,
    /// A bearer token; use the environment variable to keep it out of the process list
    #[arg(long, env = "CLICKTALLY_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// Also trust the certificates in this PEM file, such as that of a private CA
    #[arg(long, env = "CLICKTALLY_CA_FILE", value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// How long to retry a request while the server is down or busy
    #[arg(long, default_value = "30s", value_name = "DURATION", value_parser = parse_duration)]
    retry_for: Duration,
}

impl ServerArgs {
    pub(crate) fn client(self) -> Result<Client, Error> {
        let url = self.url.ok_or_else(|| Error::Usage("name the server with --url".into()))?;
        let client = Client::new(&url, self.token, self.retry_for);
        let trusting = |client: Client| match &self.ca_file {
            Some(path) => client.trusting(path),
            None => Ok(client),
        };
        client.and_then(trusting).map_err(|error| Error::Usage(error.to_string()))
    }
}

/// Adds the server's dimensions and kept fields to the flags, and returns all that it has declared. Flags that are wrong
/// whatever it has declared fail before it is asked.
pub(crate) fn declare_as(client: &Client, flags: &mut ReadingFlags) -> Result<ServerFields, Error> {
    flags
        .clone()
        .parse()
        .map(drop)
        .or_else(|error| if error.names_unknown_field() { Ok(()) } else { Err(error) })?;
    let fields = client.fields(warn)?;
    for (given, declared, flag) in
        [(&mut flags.dimensions, &fields.dimensions, "dimension"), (&mut flags.keep, &fields.keep, "keep")]
    {
        if let Some(name) =
            given.iter().find(|name| !declared.iter().any(|it| it.eq_ignore_ascii_case(name.trim())))
        {
            return Err(Error::Usage(format!(
                "--{flag}: the server would ignore {name:?}; start it with --{flag} {name}"
            )));
        }
        given.clone_from(declared);
    }
    Ok(fields)
}

/// Returns the zone that `--tz` names, for which `billing` stands for the server's billing zone.
pub(crate) fn zone_of(client: &Client, tz: Option<String>) -> Result<Option<String>, Error> {
    Ok(match tz.as_deref() {
        Some("billing") => {
            Some(client.get("/v1/days", &[], warn)?["tz"].as_str().unwrap_or("UTC").to_owned())
        }
        _ => tz,
    })
}

pub(crate) fn warn(warning: &str) {
    say(format_args!("warning: {warning}"));
}

#[derive(clap::Args)]
#[command(after_help = crate::outcome::EXIT_CODES)]
pub(crate) struct Send {
    /// The input: JSON, CSV, a server's log, Parquet or Avro (plain or compressed), a folder, or - for stdin
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    server: ServerArgs,
    /// Produce each row to Kafka instead, on these brokers
    #[arg(long, value_name = "BROKERS", requires = "topic")]
    kafka: Option<String>,
    /// The topic to produce to
    #[arg(long, value_name = "NAME", requires = "kafka")]
    topic: Option<String>,
    #[command(flatten)]
    properties: PropertyArgs,
    /// Write the rejected rows here: JSON lines, or CSV if the name ends in .csv
    #[arg(long, value_name = "FILE")]
    rejects: Option<PathBuf>,
    #[command(flatten)]
    reading: ReadingArgs,
}

enum Destination {
    Server(Client),
    Topic(Producer, String),
}

impl Send {
    pub(crate) fn run(self) -> Outcome {
        let (mut flags, files) = (ReadingFlags::from(self.reading), sources(&self.files)?);
        if self.kafka.is_some() {
            flags.clone().parse()?;
        }
        let destination = match self.kafka.zip(self.topic) {
            None => Destination::Server(self.server.client()?),
            Some((_, topic)) if !is_plain_name(&topic) => {
                return Err(Error::Usage("--topic: a name has only letters, digits, . _ and -".into()));
            }
            Some((brokers, topic)) => {
                let ca = self
                    .server
                    .ca_file
                    .iter()
                    .map(|path| ("ssl.ca.location".into(), path.display().to_string()));
                let brokers =
                    Brokers::new(&brokers, self.properties.over(&ca.collect(), &Default::default())?);
                let brokers = brokers.map_err(|problem| Error::Usage(format!("--kafka: {problem}")))?;
                Destination::Topic(Producer::connect(&brokers, &topic, self.server.retry_for)?, topic)
            }
        };
        if let Destination::Server(client) = &destination {
            declare_as(client, &mut flags)?;
        }
        let reading = flags.parse()?.respelled();
        let mut summary = Summary::new(self.rejects.as_deref(), &files)?;
        let mut progress = Progress::new(&files, true);
        let (mut accepted, mut refused, mut has_conflicts) = (0, 0, false);
        for source in &files {
            let warnings = read_events::<Error>(source, &reading, Epochs::ONE, 2, |parsed| {
                // Refuse a diff file: a void that is posted as an event would be counted, permanently.
                if parsed.has_diff_column {
                    return Err(Error::Usage(format!(
                        "{} has a diff column; apply it with `correct`, or pass over that with --set diff=",
                        source.name()
                    )));
                }
                summary.add(source, &parsed)?;
                progress.show(source, summary.read);
                let client = match &destination {
                    Destination::Server(client) => client,
                    Destination::Topic(producer, topic) => {
                        let mut rows =
                            parsed.respelled.split(|&byte| byte == b'\n').filter(|row| !row.is_empty());
                        return Ok(
                            rows.try_for_each(|row| producer.send(topic, row).map(|()| accepted += 1))?
                        );
                    }
                };
                for body in bodies(&parsed.respelled) {
                    let answer = client.post("/v1/events", &[], body, warn)?;
                    accepted += answer["accepted"].as_u64().unwrap_or(0);
                    refused += answer["rejected"].as_u64().unwrap_or(0);
                    // The server repeats the warnings of local parsing, so take only conflicts, which only it can see.
                    let mut said =
                        answer["warnings"].as_array().into_iter().flatten().filter_map(|it| it.as_str());
                    if let Some(warning) =
                        said.find(|it| WarningKind::Conflict.is_kind_of(it)).filter(|_| !has_conflicts)
                    {
                        has_conflicts = true;
                        summary.warn(format!("{}: {warning}; /v1/status counts them all", source.name()));
                    }
                    if let Some(message) = answer["errors"][0]["message"].as_str() {
                        summary.warn(format!(
                            "{}: the server rejected rows, which /v1/rejects lists: {message}",
                            source.name()
                        ));
                    }
                }
                Ok(())
            })?;
            summary.add_warnings(source.name(), &warnings);
            progress.finish_source(source);
        }
        drop(progress);
        if let Destination::Topic(producer, _) = destination {
            producer.flush()?;
        }
        if refused == 0 {
            return summary.finish(&format!("accepted {accepted}"));
        }
        summary
            .finish(&format!("accepted {accepted} + rejected by the server {refused}"))
            .map(|_| Finished::WithFindings)
    }
}

/// Splits JSON lines, at line ends, into request bodies of about `BODY_BYTES`.
fn bodies(mut lines: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let end = lines
            .iter()
            .skip(BODY_BYTES)
            .position(|&byte| byte == b'\n')
            .map_or(lines.len(), |at| BODY_BYTES + at + 1);
        lines.split_off(..end).filter(|body| !body.is_empty())
    })
}

#[derive(clap::Args)]
pub(crate) struct Correct {
    /// The diff file, in any format, or - for stdin
    #[arg(value_name = "FILE", required_unless_present_any = ["list", "revert", "revert_model"])]
    file: Option<PathBuf>,
    #[command(flatten)]
    server: ServerArgs,
    /// The correction's name [default: a hash of its rows]
    #[arg(long, value_name = "NAME")]
    id: Option<String>,
    /// Report what would change, without applying anything
    #[arg(long)]
    dry_run: bool,
    /// Revert this correction in the same epoch, so that the file takes its place
    #[arg(long, value_name = "ID", requires = "file")]
    replaces: Option<String>,
    /// Apply the file only if its rows have this digest, which --dry-run prints
    #[arg(long, value_name = "DIGEST", requires = "file")]
    expect: Option<String>,
    /// The zone of the file's dates and local times; `billing` is the server's billing zone [default: UTC]
    #[arg(
        long,
        value_name = "ZONE",
        requires = "file",
        conflicts_with = "input_tz",
        allow_hyphen_values = true
    )]
    tz: Option<String>,
    /// List the corrections instead
    #[arg(long, conflicts_with_all = ["file", "id", "dry_run", "revert"])]
    list: bool,
    /// Revert this correction instead
    #[arg(long, value_name = "ID", conflicts_with_all = ["file", "id", "dry_run"])]
    revert: Option<String>,
    /// Revert every score that this model has logged instead; `explain` and /v1/model give its name
    #[arg(long, value_name = "NAME", conflicts_with_all = ["file", "id", "dry_run", "list", "revert"])]
    revert_model: Option<String>,
    #[command(flatten)]
    reading: ReadingArgs,
}

impl Correct {
    pub(crate) fn run(self) -> Outcome {
        let client = self.server.client()?.unhurried();
        let answer = match (self.file, self.revert) {
            (Some(path), _) => {
                let (source, mut flags) = (one_source(&path)?, ReadingFlags::from(self.reading));
                declare_as(&client, &mut flags)?;
                flags.input_tz = zone_of(&client, self.tz)?.or(flags.input_tz);
                let mut diff = read_diff(&source, &flags.parse()?.respelled())?;
                if !diff.zoneless_dates.is_empty()
                    && zone_of(&client, Some("billing".into()))?.as_deref() != Some("UTC")
                {
                    diff.warnings.extend(diff.zoneless_dates.iter());
                }
                if diff.skipped > 0 {
                    warn(&format!("--where skipped {}", count(diff.skipped, "row")));
                }
                let given = [("id", &self.id), ("replaces", &self.replaces), ("expect", &self.expect)];
                let mut query: Vec<_> =
                    given.iter().filter_map(|(name, it)| Some((*name, it.as_deref()?))).collect();
                query.push(("dry_run", if self.dry_run { "true" } else { "false" }));
                let post = || client.post("/v1/corrections", &query, &diff.respelled, warn);
                let mut answer = with_progress(&client, post)?;
                // The server sees only the normalized rows, which hide some faults, so add the local warnings.
                if let Some(said) = answer["warnings"].as_array_mut() {
                    let own = diff.warnings.messages().into_iter().map(serde_json::Value::from);
                    let unsaid: Vec<_> = own.filter(|warning| !said.contains(warning)).collect();
                    said.extend(unsaid);
                }
                if answer["status"] == "reverted" {
                    warn(
                        "nothing was applied: this correction was reverted, and its id stays used; give another with --id",
                    );
                }
                answer
            }
            (None, Some(id)) => with_progress(&client, || client.delete("/v1/corrections", &id, warn))?,
            (None, None) => {
                return match self.revert_model {
                    Some(name) => revert_model(&client, &name),
                    None => each_correction(&client, |it| Ok(writeln!(io::stdout(), "{it}")?)),
                };
            }
        };
        writeln!(io::stdout(), "{answer:#}")?;
        answer["warnings"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|warning| warning.as_str())
            .for_each(warn);
        Ok(Finished::Clean)
    }
}

/// Makes a request, and every few seconds meanwhile says how far the server has come with it.
pub(crate) fn with_progress<T>(client: &Client, request: impl FnOnce() -> T) -> T {
    let (ends, ended) = std::sync::mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            while ended.recv_timeout(Duration::from_secs(3))
                == Err(std::sync::mpsc::RecvTimeoutError::Timeout)
            {
                let Ok(status) = client.get("/v1/status", &[], |_| {}) else { return };
                let applying = &status["applying"];
                if let Some(cause) = applying["cause"].as_str() {
                    let (percent, seconds) = (&applying["percent"], &applying["seconds_left"]);
                    crate::outcome::say(format_args!(
                        "applying {cause}: {percent}% done; writes wait about {seconds} s more"
                    ));
                }
            }
        });
        (request(), drop(ends)).0
    })
}

fn revert_model(client: &Client, name: &str) -> Outcome {
    let running = client.get("/v1/model", &[], warn)?["model"].take();
    if running["name"] == name && running["shadow"] == false {
        return Err(Error::Usage(
            "--revert-model: the server still logs this model's scores; start it without the model first"
                .into(),
        ));
    }
    let (mut found, mut reverted) = (false, 0);
    each_correction(client, |correction| {
        let id = correction["id"].as_str().unwrap_or_default();
        let is_own = clicktally_app::parse_scores_id(id).is_some_and(|(model, _)| model == name);
        found |= is_own;
        if is_own && correction["status"] == "applied" {
            client.delete("/v1/corrections", id, warn)?;
            reverted += 1;
        }
        Ok(())
    })?;
    if !found {
        return Err(Error::Usage(format!("--revert-model: no model named {name:?} has logged a score")));
    }
    writeln!(io::stdout(), "reverted {}", count(reverted, "correction"))?;
    Ok(Finished::Clean)
}

/// Visits all of the server's corrections, oldest first.
fn each_correction(
    client: &Client,
    mut visit: impl FnMut(&serde_json::Value) -> Result<(), Error>,
) -> Outcome {
    let mut after = "0".to_owned();
    loop {
        let page = client.get("/v1/corrections", &[("after", &after)], warn)?;
        for correction in page["corrections"].as_array().into_iter().flatten() {
            visit(correction)?;
            after = correction["epoch"].to_string();
        }
        if page["more"] != true {
            return Ok(Finished::Clean);
        }
    }
}
