//! A simulated process. Its threads are real, but only one runs at a time, and the seed decides which runs next.
//!
//! A thread gives up its turn whenever it waits. Killing the process unwinds each thread from where it waits, and
//! nothing that the threads do from then on reaches the disk.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::world::{Ending, World};
use crate::env::interfaces::{Clock, Scheduler};

#[derive(Clone)]
pub(super) struct Process {
    pub(super) world: Arc<Mutex<World>>,
    threads: Arc<Mutex<Threads>>,
    /// An instant and the simulated time that it stands for.
    start: (Instant, Duration),
    /// The server that the threads with this handle belong to.
    pub(super) server: Arc<Mutex<ServerState>>,
}

/// The faults of one server among several. A process without servers has one that never fails.
#[derive(Default)]
pub(super) struct ServerState {
    is_one_of_several: bool,
    is_dead: bool,
    pub(super) frozen_until: Duration,
    pub(super) cut_off_until: Duration,
    pub(super) exit_cause: Option<String>,
}

#[derive(Default)]
struct Threads {
    all: Vec<Thread>,
    /// The number of the thread whose turn it is.
    running: usize,
    ending: Option<Ending>,
}

#[derive(Default)]
struct Thread {
    id: Option<ThreadId>,
    turn: Arc<Condvar>,
    /// Whether the thread has found nothing to do since another thread last did something.
    is_blocked: bool,
    deadline: Option<Duration>,
    has_ended: bool,
    server: Arc<Mutex<ServerState>>,
}

impl Thread {
    /// Returns the time from which the thread can run, or `None` while only another thread can wake it.
    fn ready_at(&self) -> Option<Duration> {
        let own = if self.is_blocked { self.deadline? } else { Duration::ZERO };
        Some(own.max(self.server.lock().frozen_until)).filter(|time| *time < Duration::MAX)
    }
}

impl Process {
    pub(super) fn new(world: Arc<Mutex<World>>) -> Self {
        let start = (Instant::now(), world.lock().time);
        Self { world, threads: Arc::default(), start, server: Arc::default() }
    }

    pub(super) fn another_server(&self) -> Self {
        let state = ServerState { is_one_of_several: true, ..ServerState::default() };
        Self { server: Arc::new(Mutex::new(state)), ..self.clone() }
    }

    /// Unwinds this server's threads. The caller belongs to another, and keeps its turn meanwhile.
    pub(super) fn kill_server(&self) {
        self.server.lock().is_dead = true;
        let is_left = |thread: &&Thread| !thread.has_ended && Arc::ptr_eq(&thread.server, &self.server);
        while self
            .threads
            .lock()
            .all
            .iter()
            .filter(is_left)
            .inspect(|thread| _ = thread.turn.notify_one())
            .count()
            > 0
        {
            std::thread::yield_now();
        }
    }

    pub(super) fn is_cut_off(&self) -> bool {
        let until = self.server.lock().cut_off_until;
        self.world.lock().time < until
    }

    fn is_over(&self, threads: &Threads) -> bool {
        threads.ending.is_some() || self.server.lock().is_dead
    }

    /// Runs `main` as the first thread, and then ends the others. Returns why, if the process ended before `main` did.
    pub(super) fn run(&self, main: impl FnOnce()) -> Option<Ending> {
        let mut is_done = false;
        let body = || {
            main();
            is_done = true;
            self.end(Ending::Killed);
        };
        self.run_thread(self.add_thread(), Box::new(body));
        while !self.threads.lock().all.iter().all(|thread| thread.has_ended) {
            std::thread::yield_now();
        }
        self.threads.lock().ending.clone().filter(|_| !is_done)
    }

    /// Starts a change to the disk or the store. This is where a crash strikes, and it fails once the process is dead.
    pub(super) fn begin_change(&self) -> io::Result<MutexGuard<'_, World>> {
        let is_scheduled = self.number(&self.threads.lock()).is_some() && !std::thread::panicking();
        let left = |world: &mut World| {
            world.faults.crash_after.as_mut().map(|it| std::mem::replace(it, it.saturating_sub(1)))
        };
        if is_scheduled && left(&mut self.world.lock()) == Some(0) {
            self.end(Ending::Killed);
            resume_unwind(Box::new(()));
        }
        if self.is_over(&self.threads.lock()) {
            return Err(io::Error::other("the process is dead"));
        }
        Ok(self.world.lock())
    }

    /// Lets the other threads run for a random time of up to `most`, but no longer than `timeout`. Returns the random time.
    pub(super) fn take_time(&self, most: Duration, timeout: Duration) -> Duration {
        if self.server.lock().is_dead {
            return Duration::ZERO;
        }
        let time =
            Duration::from_micros(self.world.lock().random.below(most.as_micros() as usize + 1) as u64);
        self.wait(Some(self.now() + time.min(timeout)), &mut || false);
        time
    }

    fn number(&self, threads: &Threads) -> Option<usize> {
        threads.all.iter().position(|thread| thread.id == Some(std::thread::current().id()))
    }

    fn end(&self, ending: Ending) {
        let mut threads = self.threads.lock();
        threads.ending.get_or_insert(ending);
        threads.all.iter().for_each(|thread| _ = thread.turn.notify_one());
    }

    /// Lets this server's threads check again what they wait for. Those of other servers wait only for the time.
    fn wake_own(&self, threads: &mut Threads) {
        let own = threads.all.iter_mut().filter(|thread| Arc::ptr_eq(&thread.server, &self.server));
        own.for_each(|thread| thread.is_blocked = false);
    }

    /// Gives the turn to a thread that can run, having advanced the time to the next deadline if none can.
    fn pass_turn(&self, threads: &mut MutexGuard<'_, Threads>) {
        let mut world = self.world.lock();
        let alive = || threads.all.iter().enumerate().filter(|(_, thread)| !thread.has_ended);
        let Some(next) = alive().filter_map(|(_, thread)| thread.ready_at()).min() else {
            return MutexGuard::unlocked(threads, || self.end(Ending::Broken("all threads wait for ever")));
        };
        world.time = world.time.max(next);
        let is_ready = |thread: &Thread| thread.ready_at().is_some_and(|it| it <= world.time);
        let ready: Vec<_> =
            alive().filter(|(_, thread)| is_ready(thread)).map(|(number, _)| number).collect();
        threads.running = ready[world.random.below(ready.len())];
        threads.all[threads.running].turn.notify_one();
    }

    /// Blocks until it is the turn of the thread `number`. Returns `false` if the process ends instead.
    fn await_turn(&self, threads: &mut MutexGuard<'_, Threads>, number: usize) -> bool {
        let turn = Arc::clone(&threads.all[number].turn);
        turn.wait_while(threads, |threads| threads.running != number && !self.is_over(threads));
        !self.is_over(threads)
    }
}

impl Scheduler for Process {
    fn wait(&self, deadline: Option<Instant>, is_ready: &mut dyn FnMut() -> bool) {
        let (deadline, mut has_worked) = (deadline.map(|it| self.start.1 + (it - self.start.0)), true);
        while !is_ready() && deadline.is_none_or(|deadline| self.world.lock().time < deadline) {
            let mut threads = self.threads.lock();
            let number = self.number(&threads).expect("only the engine's own threads wait");
            if !self.is_over(&threads) {
                if std::mem::take(&mut has_worked) {
                    self.wake_own(&mut threads);
                }
                (threads.all[number].is_blocked, threads.all[number].deadline) = (true, deadline);
                self.pass_turn(&mut threads);
            }
            if !self.await_turn(&mut threads, number) {
                drop(threads);
                return if std::thread::panicking() {
                } else {
                    resume_unwind(Box::new(()))
                };
            }
        }
    }

    fn add_thread(&self) -> usize {
        let mut threads = self.threads.lock();
        let thread = Thread { server: Arc::clone(&self.server), ..Thread::default() };
        threads.all.push(thread);
        threads.all.len() - 1
    }

    fn run_thread(&self, number: usize, body: Box<dyn FnOnce() + '_>) {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let mut threads = self.threads.lock();
            threads.all[number].id = Some(std::thread::current().id());
            let is_alive = self.await_turn(&mut threads, number);
            drop(threads);
            if is_alive { body() } else { resume_unwind(Box::new(())) }
        }));
        if outcome.is_err() && !self.server.lock().is_dead {
            self.end(Ending::Broken("a thread panicked"));
        }
        let mut threads = self.threads.lock();
        threads.all[number].has_ended = true;
        if !self.is_over(&threads) {
            self.wake_own(&mut threads);
            self.pass_turn(&mut threads);
        }
    }

    fn exit(&self, cause: String) -> ! {
        if self.server.lock().is_one_of_several {
            let mut server = self.server.lock();
            (server.exit_cause, server.frozen_until) = (Some(cause.clone()), Duration::MAX);
            drop(server);
            self.wait(None, &mut || false);
        }
        self.end(Ending::Exited(cause));
        resume_unwind(Box::new(()))
    }
}

impl Clock for Process {
    fn wall_ms(&self) -> i64 {
        let world = self.world.lock();
        world.time.as_millis() as i64 + world.faults.clock_ahead_ms
    }

    fn now(&self) -> Instant {
        self.start.0 + (self.world.lock().time - self.start.1)
    }

    fn random(&self) -> io::Result<u64> {
        Ok(self.world.lock().random.next())
    }

    fn scheduler(&self) -> Option<&dyn Scheduler> {
        Some(self)
    }
}
