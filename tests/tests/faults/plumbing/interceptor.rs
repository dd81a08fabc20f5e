//! Holds chosen system calls of one agent, as a stuck disk or a contended kernel lock would.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc},
    thread,
};

use testbed::wait_until;

use super::{
    seccomp::Listener,
    syscall::{Call, Syscall},
};

type Rule = Box<dyn FnMut(&Call) -> bool + Send>;

#[derive(Default)]
struct State {
    should_hold: Option<Rule>,
    held: Vec<(Arc<Listener>, u64)>,
}

/// Lets every call through, except between [`hold`](Self::hold) and [`release`](Self::release).
pub(crate) struct Interceptor {
    syscalls: &'static [Syscall],
    state: Arc<Mutex<State>>,
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Interceptor {
    pub(crate) fn new(syscalls: &'static [Syscall]) -> Self {
        Self { syscalls, state: Arc::default() }
    }

    /// Intercepts the processes that `start` starts.
    ///
    /// A filter is inherited and cannot be removed, so `start` gets a thread that ends with it.
    pub(crate) fn around<T: Send>(&self, start: impl FnOnce() -> T + Send) -> T {
        let (sender, receiver) = mpsc::channel();
        let (syscalls, state) = (self.syscalls, self.state.clone());
        thread::spawn(move || {
            receiver.recv().map(|listener| supervise(listener, syscalls, &state))
        });
        let filtered = move || {
            let patterns = syscalls.iter().flat_map(|syscall| syscall.patterns());
            sender.send(Listener::install(patterns)).unwrap();
            start()
        };
        thread::scope(|scope| scope.spawn(filtered).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// From now on, shows each call to `rule`, and holds it if that returns true.
    pub(crate) fn hold(&self, rule: impl FnMut(&Call) -> bool + Send + 'static) {
        lock(&self.state).should_hold = Some(Box::new(rule));
    }

    pub(crate) fn is_holding(&self) -> bool {
        !lock(&self.state).held.is_empty()
    }

    #[track_caller]
    pub(crate) fn await_held(&self) {
        wait_until(&format!("the agent is stuck in one of {:?}", self.syscalls), || {
            self.is_holding()
        });
    }

    /// Lets the held calls run, and all later ones.
    pub(crate) fn release(&self) {
        let State { held, .. } = std::mem::take(&mut *lock(&self.state));
        for (listener, id) in held {
            listener.resume(id);
        }
    }
}

impl Drop for Interceptor {
    fn drop(&mut self) {
        self.release();
    }
}

fn supervise(listener: Listener, syscalls: &[Syscall], state: &Mutex<State>) {
    let listener = Arc::new(listener);
    while let Some(notice) = listener.receive() {
        let mut state = lock(state);
        let judge =
            |rule: &mut Rule| Call::decode(&notice, syscalls).is_some_and(|call| rule(&call));
        if state.should_hold.as_mut().is_some_and(judge) {
            state.held.push((listener.clone(), notice.id));
        } else {
            listener.resume(notice.id);
        }
    }
}
