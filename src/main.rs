//! The `clicktally` binary: parses the command line and runs the subcommand. This crate holds the flags and the wiring;
//! the library crates do the work.

mod aggregate;
mod audit;
mod backup;
mod catalog;
mod config;
mod demo;
mod experiments;
mod feeds;
mod flags;
mod fraud;
mod inspect;
mod invoice;
mod link;
mod logging;
mod model;
mod outcome;
mod peers;
mod progress;
mod reloadable;
mod score;
mod scoring;
mod send;
mod serve;
mod simulate;
mod storage;
mod summary;
mod units;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Exact ad click counts: each click once, in the minute it happened
#[derive(Parser)]
#[command(version, max_term_width = 110, after_help = outcome::EXIT_CODES)]
enum Command {
    /// Run a server with generated traffic and a dashboard; needs no setup
    Demo(demo::Demo),
    /// Show a file's format and columns, and the flags that it probably needs
    Inspect(inspect::Inspect),
    /// Count the events in files
    Aggregate(Box<aggregate::Aggregate>),
    /// Serve counts over HTTP, from a durable data folder
    Serve(Box<serve::Serve>),
    /// Load files into a server or a Kafka topic, with retries
    Send(send::Send),
    /// Apply a diff file to a server, or list or revert its corrections
    Correct(send::Correct),
    /// Give a server its catalog of ads and prices, or print it
    Catalog(catalog::Catalog),
    /// Issue an advertiser's invoice on a server, or print its invoices
    Invoice(invoice::Invoice),
    /// Print a signed link, by which a server collects a click or an impression itself
    Link(link::LinkCommand),
    /// Train a fraud model, or score clicks with one
    #[command(subcommand)]
    Model(Box<model::ModelCommand>),
    /// Check a server's counts against its raw records, or against outside files
    Reconcile(audit::Reconcile),
    /// List the events behind a server's count, and how each arrived
    Explain(audit::Explain),
    /// Account for every difference between auctions won and beacons billed, from files
    Bridge(audit::Bridge),
    /// Copy a running server's data folder
    Backup(backup::Backup),
    /// Rebuild a data folder from a raw archive alone
    Rebuild(storage::Rebuild),
    /// Verify every checksum of a data folder and its archive, and say how to mend any damage
    Check(storage::Check),
    /// Write a seeded click log as JSON lines
    Generate(experiments::Generate),
    /// Check both plans against a from-scratch computation, at every epoch of seeded scenarios
    Verify(experiments::Verify),
    /// Run the engine on a simulated disk, clock and object store, under faults that a seed decides
    Simulate(simulate::Simulate),
    /// Write scenarios to score engines on: the frozen corpus, or one from your own log
    Scenario(Box<score::Scenario>),
    /// Score an engine on a scenario, through its adapter or from its output
    Score(score::Score),
    /// Speak the adapter protocol on stdin and stdout, so that clicktally can be scored like any engine
    Adapter {
        /// The dataflow to run: tuned or reference
        #[arg(long, default_value = "tuned")]
        plan: clicktally_dataflow::Plan,
    },
    /// Score every installed engine on the corpus, and write a report
    #[cfg(feature = "bench")]
    Scorecard(clicktally_experiments::bench::Scorecard),
    /// Benchmark this binary against a baseline, and check that their results are equal
    #[cfg(feature = "bench")]
    Bench(clicktally_experiments::bench::Bench),
    /// Benchmark this binary against a baseline; this build lacks the feature `bench`
    #[cfg(not(feature = "bench"))]
    #[command(alias = "scorecard")]
    Bench {
        #[arg(hide = true, allow_hyphen_values = true)]
        _flags: Vec<String>,
    },
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    outcome::exit_code(match Command::parse() {
        Command::Demo(demo) => demo.run(),
        Command::Inspect(inspect) => inspect.run(),
        Command::Aggregate(aggregate) => aggregate.run(),
        Command::Serve(serve) => serve.run(None),
        Command::Send(send) => send.run(),
        Command::Correct(correct) => correct.run(),
        Command::Catalog(catalog) => catalog.run(),
        Command::Invoice(invoice) => invoice.run(),
        Command::Link(link) => link.run(),
        Command::Model(model) => model.run(),
        Command::Backup(backup) => backup.run(),
        Command::Reconcile(reconcile) => reconcile.run(),
        Command::Explain(explain) => explain.run(),
        Command::Bridge(bridge) => bridge.run(),
        Command::Rebuild(rebuild) => rebuild.run(),
        Command::Check(check) => check.run(),
        Command::Generate(generate) => generate.run(),
        Command::Verify(verify) => verify.run(),
        Command::Simulate(simulate) => simulate.run(),
        Command::Scenario(scenario) => scenario.run(),
        Command::Score(score) => score.run(),
        Command::Adapter { plan } => score::adapter(plan),
        #[cfg(feature = "bench")]
        Command::Scorecard(scorecard) => experiments::scorecard(&scorecard),
        Command::Completions { shell } => completions(shell),
        #[cfg(feature = "bench")]
        Command::Bench(bench) => experiments::bench(&bench),
        #[cfg(not(feature = "bench"))]
        Command::Bench { .. } => {
            Err(outcome::Error::Usage("this build has no benchmarks; build it with --features bench".into()))
        }
    })
}

fn completions(shell: clap_complete::Shell) -> outcome::Outcome {
    // Generate into a buffer, because `clap_complete` would panic if stdout were closed.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "clicktally", &mut script);
    std::io::stdout().write_all(&script)?;
    Ok(outcome::Finished::Clean)
}
