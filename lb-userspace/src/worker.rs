//! Threads for whatever may block, and a record of what each is waiting for.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, PoisonError,
        mpsc::{self, Receiver, Sender},
    },
    thread::{self, Thread, ThreadId},
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

/// Every wait that is under way in this process, oldest first.
static WAITS: Mutex<Vec<Arc<Wait>>> = Mutex::new(Vec::new());

struct Wait {
    what: String,
    thread: ThreadId,
    since: Instant,
}

/// Keeps a wait on record until it is dropped.
pub(crate) struct Waiting(Arc<Wait>);

/// Records that the caller waits for `what`, a phrase such as "the disk, to store applied.json".
pub(crate) fn waiting_for(what: impl Into<String>) -> Waiting {
    let wait = Wait { what: what.into(), thread: thread::current().id(), since: Instant::now() };
    let wait = Arc::new(wait);
    lock(&WAITS).push(wait.clone());
    Waiting(wait)
}

impl Drop for Waiting {
    fn drop(&mut self) {
        lock(&WAITS).retain(|wait| !Arc::ptr_eq(wait, &self.0));
    }
}

/// What has been waited for longer than `threshold`.
pub(crate) fn waits_longer_than(threshold: Duration) -> Vec<String> {
    let waits = lock(&WAITS);
    let long = waits.iter().filter(|wait| wait.since.elapsed() > threshold);
    long.map(|wait| wait.what.clone()).collect()
}

/// What `thread` is waiting for now.
pub(crate) fn wait_of(thread: ThreadId) -> Option<String> {
    lock(&WAITS).iter().rfind(|wait| wait.thread == thread).map(|wait| wait.what.clone())
}

/// Locks a mutex. Poison means nothing here, since a panic on any thread ends the process.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts a thread whose panic ends the process: an agent that is restarted is better than one that
/// runs on without a worker.
pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> ThreadId {
    let guarded = || {
        if catch_unwind(AssertUnwindSafe(work)).is_err() {
            std::process::exit(101);
        }
    };
    let handle = thread::Builder::new().name(name.to_owned()).spawn(guarded);
    handle.expect("cannot start a thread").thread().id()
}

/// The way to wake a thread that is parked while it has nothing to do.
#[derive(Default)]
pub(crate) struct Alarm(OnceLock<Thread>);

impl Alarm {
    /// Makes the caller the thread to wake. It must look for work after this, and before it parks.
    pub(crate) fn listen(&self) {
        self.0.get_or_init(thread::current);
    }

    /// Unparks that thread, or keeps it from parking the next time.
    pub(crate) fn ring(&self) {
        if let Some(thread) = self.0.get() {
            thread.unpark();
        }
    }
}

/// Reads files on a thread of its own, which is left behind if they block for good.
pub(crate) async fn read_files<T: Send + 'static>(
    what: String,
    read: impl FnOnce() -> T + Send + 'static,
) -> T {
    let (sender, result) = oneshot::channel();
    let _waiting = waiting_for(what);
    spawn("files", move || drop(sender.send(read())));
    result.await.expect("a thread that panics ends the process")
}

type Job<S> = Box<dyn FnOnce(&mut S) + Send>;

/// The way to a thread that owns an `S`, and runs jobs on it in the order in which they come.
pub(crate) struct Worker<S> {
    jobs: Sender<Job<S>>,
    thread: ThreadId,
}

impl<S> Clone for Worker<S> {
    fn clone(&self) -> Self {
        Self { jobs: self.jobs.clone(), thread: self.thread }
    }
}

impl<S: 'static> Worker<S> {
    /// A worker on a new thread, which ends with the last handle.
    pub(crate) fn spawn(name: &str, mut state: S) -> Self
    where
        S: Send,
    {
        let (jobs, queue) = mpsc::channel::<Job<S>>();
        Self { jobs, thread: spawn(name, move || queue.iter().for_each(|job| job(&mut state))) }
    }

    /// A worker whose jobs the calling thread must take from the receiver.
    pub(crate) fn on_this_thread() -> (Self, Receiver<Job<S>>) {
        let (jobs, queue) = mpsc::channel();
        (Self { jobs, thread: thread::current().id() }, queue)
    }

    /// Queues a job, and never waits. A worker that has stopped drops it.
    pub(crate) fn submit(&self, job: impl FnOnce(&mut S) + Send + 'static) {
        let _ = self.jobs.send(Box::new(job));
    }

    /// Blocks until the jobs that are queued now are done.
    pub(crate) fn flush(&self) {
        let (done, is_done) = mpsc::channel::<()>();
        self.submit(|_| drop(done));
        let _ = is_done.recv();
    }

    pub(crate) fn thread(&self) -> ThreadId {
        self.thread
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_blocked_job_holds_up_no_caller_and_says_what_it_waits_for() {
        let worker = Worker::spawn("test", Vec::new());
        let ((release, released), (start, started)) = (mpsc::channel::<()>(), mpsc::channel());
        worker.submit(move |done| {
            let _waiting = waiting_for("the test");
            start.send(()).unwrap();
            let _ = released.recv();
            done.push(1);
        });
        let (report, reported) = mpsc::channel();
        worker.submit(move |done| report.send(done.clone()).unwrap());
        started.recv().unwrap();
        assert_eq!(wait_of(worker.thread()).as_deref(), Some("the test"));
        drop(release);
        assert_eq!(reported.recv().unwrap(), [1]);
        assert_eq!(wait_of(worker.thread()), None);
    }
}
