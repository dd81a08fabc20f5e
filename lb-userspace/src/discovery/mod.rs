//! Backends that are looked up: DNS names and Kubernetes endpoints. The last good answer always stands.

mod endpoints;
mod names;
mod slices;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fmt,
    net::SocketAddr,
    path::Path,
};

use anyhow::{Result, ensure};
use lb_common::layout::MAX_CANDIDATES;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    config::{Backend, BackendAddress, Profile, Service},
    model::{Answers, sources::Sources},
};

#[derive(Clone, Eq, Hash, PartialEq)]
enum Question {
    Name(String),
    Slices(slices::Query),
}

impl Question {
    /// What its answer is stored under. An edit of the service around it keeps the answer.
    fn key(&self) -> String {
        match self {
            Self::Name(name) => name.clone(),
            Self::Slices(slices::Query { spec, .. }) => {
                format!(
                    "{}:{} in {}",
                    spec.service,
                    spec.port.as_deref().unwrap_or_default(),
                    spec.kubeconfig.as_deref().unwrap_or(Path::new("this cluster")).display()
                )
            }
        }
    }
}

impl fmt::Display for Question {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Name(name) => write!(formatter, "the name {name}"),
            Self::Slices(query) => {
                write!(formatter, "the EndpointSlices of {}", query.spec.service)
            }
        }
    }
}

/// Addresses, never none, or why there are none. Those of a name have port 0.
type Finding = Result<Vec<SocketAddr>, Failure>;

#[derive(Clone, PartialEq)]
struct Failure {
    why: String,
    /// Whether the node has no credentials to ask with, as after it has left its cluster.
    lacks_kubeconfig: bool,
}

struct Following {
    /// Empty until the first success.
    last: Vec<SocketAddr>,
    failure: Option<Failure>,
    _task: AbortOnDropHandle<()>,
}

/// The running look-ups.
pub(crate) struct Discovery {
    following: HashMap<Question, Following>,
    /// What the state directory holds.
    stored: Answers,
    profile: Profile,
    sender: mpsc::UnboundedSender<(Question, Finding)>,
    findings: mpsc::UnboundedReceiver<(Question, Finding)>,
}

impl Discovery {
    pub(crate) fn new(stored: Answers) -> Self {
        let (sender, findings) = mpsc::unbounded_channel();
        Self { following: HashMap::new(), stored, profile: Profile::default(), sender, findings }
    }

    /// Follows what these services need, and nothing else.
    pub(crate) fn watch<'a>(
        &mut self,
        services: impl Iterator<Item = &'a Service>,
        profile: Profile,
    ) {
        self.profile = profile;
        let asked = |service| questions(service, profile).map(move |question| (question, service));
        let wanted: HashMap<_, _> = services.flat_map(asked).collect();
        self.following.retain(|question, _| wanted.contains_key(question));
        for (question, service) in wanted {
            self.following.entry(question).or_insert_with_key(|question| {
                let last = self.stored.get(&question.key()).cloned().unwrap_or_default();
                let listed = service.backends.iter().map(|it| it.address.clone()).collect();
                let task = tokio::spawn(follow(
                    question.clone(),
                    listed,
                    last.clone(),
                    self.sender.clone(),
                ));
                Following { last, failure: None, _task: AbortOnDropHandle::new(task) }
            });
        }
    }

    /// A name of these services whose first answer is still worth waiting for.
    pub(crate) fn pending_name(&self, sources: &Sources) -> Option<&str> {
        let mut asked = sources.iter().flat_map(|owned| questions(owned.service, self.profile));
        asked.find_map(|question| match self.following.get_key_value(&question)? {
            (Question::Name(name), Following { last, failure: None, .. }) if last.is_empty() => {
                Some(name.as_str())
            }
            _ => None,
        })
    }

    /// Whether each look-up of the service has an answer.
    pub(crate) fn has_answered(&self, service: &Service) -> bool {
        questions(service, self.profile)
            .all(|question| self.following.get(&question).is_some_and(|it| !it.last.is_empty()))
    }

    /// Waits for a finding, and takes it in. Safe to cancel.
    pub(crate) async fn next(&mut self) {
        let Some((question, finding)) = self.findings.recv().await else { return };
        let Some(following) = self.following.get_mut(&question) else { return };
        match finding {
            Ok(addresses) => {
                if addresses != following.last {
                    log::info!("new answer for {question}: {} in all", addresses.len());
                }
                (following.last, following.failure) = (addresses, None);
            }
            Err(failure) => following.failure = Some(failure),
        }
    }

    /// The service's backends, all by IP address, followed by those of `others` that it lacks.
    pub(crate) fn backends(&self, service: &Service, others: &[Backend]) -> Vec<Backend> {
        let last =
            |question| self.following.get(&question).map_or(&[][..], |following| &following.last);
        let mut backends = Vec::new();
        for Backend { address, weight, backup } in &service.backends {
            let addresses = match address {
                BackendAddress::Ip(address) => vec![*address],
                BackendAddress::Named(name, port) => last(Question::Name(name.clone()))
                    .iter()
                    .map(|found| SocketAddr::new(found.ip(), *port))
                    .collect(),
            };
            backends.extend(addresses.into_iter().map(|address| Backend {
                address: BackendAddress::Ip(address),
                weight: *weight,
                backup: *backup,
            }));
        }
        let slices = slices::Query::of(service, self.profile).map(Question::Slices);
        let slices = slices.and_then(|question| self.following.get(&question));
        if let Some(Following { last: found, failure, .. }) = slices
            && !found.is_empty()
        {
            // One that is also listed keeps its weight.
            let listed = |address| {
                backends
                    .iter()
                    .find(|backend| backend.address == address)
                    .cloned()
                    .unwrap_or(address.into())
            };
            let found = found.iter().copied().map(BackendAddress::Ip).map(listed);
            // The list may be of a cluster that is no more, and joining the next one needs the frontend.
            let has_left = failure.as_ref().is_some_and(|failure| failure.lacks_kubeconfig);
            let spare = backends.iter().filter(|_| has_left);
            backends =
                found.chain(spare.map(|it| Backend { backup: true, ..it.clone() })).collect();
        }
        backends.extend_from_slice(others);
        let mut seen = HashSet::new();
        backends.retain(|backend| seen.insert(backend.address.clone()));
        backends.truncate(MAX_CANDIDATES);
        backends
    }

    /// The answers, if they differ from when this was last asked.
    pub(crate) fn changed_answers(&mut self) -> Option<Answers> {
        let answered = self.following.iter().filter(|(_, following)| !following.last.is_empty());
        let answers: Answers = answered
            .map(|(question, following)| (question.key(), following.last.clone()))
            .collect();
        (answers != self.stored).then(|| {
            self.stored.clone_from(&answers);
            answers
        })
    }

    pub(crate) fn warnings(&self) -> BTreeSet<String> {
        let warning = |(question, following): (&Question, &Following)| {
            let kept = if following.last.is_empty() { "" } else { "; keeping the last answer" };
            following
                .failure
                .as_ref()
                .map(|failure| format!("cannot look up {question}: {}{kept}", failure.why))
        };
        self.following.iter().filter_map(warning).collect()
    }
}

fn questions(service: &Service, profile: Profile) -> impl Iterator<Item = Question> {
    let names = service.backends.iter().filter_map(|backend| match &backend.address {
        BackendAddress::Named(name, _) => Some(Question::Name(name.clone())),
        BackendAddress::Ip(_) => None,
    });
    names.chain(slices::Query::of(service, profile).map(Question::Slices))
}

async fn follow(
    question: Question,
    listed: Vec<BackendAddress>,
    last: Vec<SocketAddr>,
    findings: mpsc::UnboundedSender<(Question, Finding)>,
) {
    let mut reported = None;
    let report = |found: Result<Vec<SocketAddr>>| {
        let finding = found.and_then(usable).map_err(|error| Failure {
            why: format!("{error:#}"),
            lacks_kubeconfig: error.is::<slices::NoKubeconfig>(),
        });
        if reported.replace(finding.clone()).as_ref() != Some(&finding) {
            // The receiver outlives this task.
            let _ = findings.send((question.clone(), finding));
        }
    };
    match &question {
        Question::Name(name) => names::follow(name, &listed, last, report).await,
        Question::Slices(query) => slices::follow(query, last, report).await,
    }
}

/// Leaves out what could not be written as a backend, such as a link-local address.
fn usable(mut addresses: Vec<SocketAddr>) -> Result<Vec<SocketAddr>> {
    addresses.retain(|address| BackendAddress::new(&address.ip().to_string(), 1).is_ok());
    addresses.sort_unstable();
    addresses.dedup();
    ensure!(!addresses.is_empty(), "the answer has no usable address");
    ensure!(
        addresses.len() <= MAX_CANDIDATES,
        "the answer has more than {MAX_CANDIDATES} addresses"
    );
    Ok(addresses)
}
