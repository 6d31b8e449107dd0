//! Joining a job: connecting to the bootstrap root, then to the relay.

use super::config::{BootstrapConfig, RootOwner};
use super::connection::{ConnectError, Connection, JoinDeadline, Poller, connect};
use super::control_plane::ControlPlane;
use super::error::{JoinError, describe_join_timeout};
use super::relay_client::{RelayJob, RelayLocation, bind_relay};
use super::rendezvous::Network;
use super::root::{BootstrapRoot, MAX_WAIT};
use super::secret::Nonce;
use super::socket::ListenSocket;
use super::unique_id;
use super::wire::{ControlFrame, Hello, MAX_PAYLOAD};
use crate::os::clock::Stopwatch;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

/// How long one of several addresses may keep the others from being tried.
const ADDRESS_TIMEOUT: Duration = Duration::from_secs(5);

const LOOK_UP_INTERVAL: Duration = Duration::from_millis(500);

/// How long after its deadline a rank waits for the root to say who is missing.
const REPLY_TIMEOUT: Duration = Duration::from_secs(1);

const NO_REPLY: &str = "it is frozen, or a firewall or a cut in the network is in the way";

/// What a rank sends to the bootstrap root.
#[derive(Clone)]
pub(crate) struct JoinParams {
    pub version: String,
    /// Names and values on which all ranks must agree.
    pub settings: Vec<(String, String)>,
    /// What every other rank should learn about this one.
    pub peer_info: Vec<u8>,
    /// How long to wait for the other ranks.
    pub join_timeout: Duration,
    /// How long a rank may be silent before it is lost. The job uses the shortest of all.
    pub heartbeat_timeout: Duration,
}

/// The result of joining.
pub(crate) struct Joined {
    /// Every rank's peer info, in order of rank.
    pub peer_infos: Vec<Vec<u8>>,
    /// Known to these ranks alone, and new for each communicator.
    pub key: [u8; 32],
    pub control: ControlPlane,
    pub network: Network,
}

/// Waits until every rank of the job has come, or until `cancelled` returns true.
pub(crate) fn join(
    config: &BootstrapConfig,
    params: &JoinParams,
    cancelled: &dyn Fn() -> bool,
) -> Result<Joined, JoinError> {
    let stopwatch = Stopwatch::start();
    let deadline = JoinDeadline { stopwatch: &stopwatch, at: params.join_timeout, cancelled };
    let mut attempt = JoinAttempt { config, params, deadline, root: None };
    let joined = attempt.run();
    if let Some(root) = &attempt.root
        && !matches!(joined, Ok(_) | Err(JoinError::Refused(_)))
    {
        root.cancel();
    }
    joined
}

/// Stops the bootstrap root that this process may run for a rank that will now never join.
pub(crate) fn abandon(config: &BootstrapConfig) {
    if let Some(root) = unique_id::take_root(&config.secret) {
        root.cancel();
    }
}

struct JoinAttempt<'a> {
    config: &'a BootstrapConfig,
    params: &'a JoinParams,
    deadline: JoinDeadline<'a>,
    /// The bootstrap root, if this rank runs it.
    root: Option<BootstrapRoot>,
}

/// What the bootstrap root sends once all ranks have come.
struct Gathered {
    peer_infos: Vec<Vec<u8>>,
    nonce: Nonce,
    heartbeat_timeout: Duration,
    relay: SocketAddr,
    has_remote_ranks: bool,
}

impl JoinAttempt<'_> {
    fn run(&mut self) -> Result<Joined, JoinError> {
        let config = self.config;
        let mut poller = Poller::new(4).map_err(JoinError::trying("create a poller"))?;
        let connection = self.start_or_connect(&mut poller)?;
        let (own_ip, root_ip) =
            connection.stream.ends().map_err(|error| self.root_error(error.into()))?;
        let offer =
            (config.rank == 0).then(|| bind_relay(&connection.stream, config.root.is_public()));
        let (listener, relay_port) =
            offer.transpose().map_err(JoinError::trying("open a port"))?.unzip();
        let Gathered { peer_infos, nonce, heartbeat_timeout, relay, has_remote_ranks } =
            self.all_gather(poller, connection, relay_port.unwrap_or(0))?;
        let job = RelayJob {
            rank: config.rank,
            present: vec![true; peer_infos.len()],
            key: config.secret.derive("relay", &nonce),
            heartbeat_timeout: heartbeat_timeout.min(MAX_WAIT),
            multi_host: config.root.is_public() || has_remote_ranks,
        };
        let RelayJob { multi_host, heartbeat_timeout, .. } = job;
        let network = Network { own_ip, root_ip, multi_host, heartbeat_timeout };
        let control = self.attach(job, RelayLocation::new(0, relay, root_ip, listener))?;
        Ok(Joined {
            peer_infos,
            key: config.secret.derive("transport", &nonce).0,
            control,
            network,
        })
    }

    fn all_gather(
        &self,
        mut poller: Poller,
        mut connection: Connection,
        relay_port: u16,
    ) -> Result<Gathered, JoinError> {
        let Self { config, params, .. } = self;
        let root = config.root_owner.name();
        let mut hello = Some(self.hello(relay_port)?);
        let mut deadline = self.deadline.after(self.time_left().saturating_add(REPLY_TIMEOUT));
        let mut peer_infos = Vec::new();
        connection
            .push(&ControlFrame::Version { rank: config.rank, version: params.version.clone() });
        let reason = loop {
            connection.flush();
            let complete = peer_infos.len() == config.size as usize;
            match connection.next() {
                Ok(None) => match deadline.next_sleep() {
                    Ok(sleep) => poller.wait(sleep),
                    Err(ConnectError::Cancelled) => return Err(JoinError::Cancelled),
                    Err(_) => {
                        let limit = describe_join_timeout(params.join_timeout);
                        // The first release's root answers only once two ranks' versions differ.
                        let or = match hello {
                            Some(_) => format!("its Outrigger version is not {}", params.version),
                            None => "the network to it is cut".into(),
                        };
                        break format!("{root} is frozen, or {or} ({limit})");
                    }
                },
                Ok(Some(ControlFrame::Accepted)) if let Some(hello) = hello.take() => {
                    connection.push(&hello)
                }
                Ok(Some(ControlFrame::Peer(peer_info))) if !complete => {
                    peer_infos.push(peer_info);
                    // All ranks came in time, so let a long reply arrive.
                    deadline.at = deadline.at.max(deadline.after(REPLY_TIMEOUT).at);
                }
                Ok(Some(ControlFrame::Start {
                    nonce,
                    heartbeat_timeout,
                    relay,
                    has_remote_ranks,
                })) if complete => {
                    return Ok(Gathered {
                        peer_infos,
                        nonce,
                        heartbeat_timeout,
                        relay,
                        has_remote_ranks,
                    });
                }
                Ok(Some(ControlFrame::Refused(reason))) => break reason,
                _ => {
                    break self
                        .own_root_failure()
                        .unwrap_or_else(|| format!("{root} gave up or died"));
                }
            }
        };
        Err(JoinError::Refused(reason))
    }

    /// Connects to the first relay.
    fn attach(&self, job: RelayJob, relay: RelayLocation) -> Result<ControlPlane, JoinError> {
        let address = relay.address.to_string();
        let heartbeat_timeout = job.heartbeat_timeout;
        let (control, connected) = ControlPlane::start(job, relay)
            .map_err(JoinError::trying("start the control plane's threads"))?;
        let error = match self.deadline.after(self.params.join_timeout).receive(&connected) {
            Ok(Some(Ok(()))) => return Ok(control),
            Ok(Some(Err(error))) | Err(error) => self.connect_error("rank 0", address, error),
            Ok(None) => {
                let limit =
                    format!("the limit is {heartbeat_timeout:?}, half of OUTRIGGER_TIMEOUT");
                let cause = format!("{NO_REPLY} ({limit})");
                JoinError::Unreachable { host: "rank 0".into(), address, cause }
            }
        };
        control.set_failed();
        Err(error)
    }

    /// Starts the bootstrap root if that falls to this rank, and connects to it.
    fn start_or_connect(&mut self, poller: &mut Poller) -> Result<Connection, JoinError> {
        let config = self.config;
        if config.root_owner == RootOwner::IdCreator {
            self.root = unique_id::take_root(&config.secret);
        }
        if !self.listens() {
            return self.connect_to_root(poller);
        }
        match ListenSocket::bind(&config.root.to_listen_at()) {
            Ok(listener) => {
                let advice = (config.root.advice())
                    .map(|advice| format!("rank 0 listens at {}; {advice}", config.root));
                let root = BootstrapRoot::open(listener, config.secret.clone(), advice);
                self.root = Some(root.map_err(JoinError::trying("start the bootstrap root"))?);
                self.connect_to_root(poller)
            }
            Err(error) => {
                // If a second rank 0 has the address, join its root, which reports the duplicate
                // to all. It may have bound the address and not listen yet.
                let deadline = self.deadline.after(Duration::from_secs(1));
                let address = config.root.as_seen_by_owner();
                loop {
                    match (
                        connect(poller, &address, &config.secret, deadline),
                        deadline.next_sleep(),
                    ) {
                        (Ok(connection), _) => return Ok(connection),
                        (_, Ok(sleep)) if error.kind() == ErrorKind::AddrInUse => {
                            poller.wait(sleep)
                        }
                        _ => break,
                    }
                }
                let with_hint = |hint| io::Error::new(error.kind(), format!("{error}; {hint}"));
                let cause = match error.kind() {
                    ErrorKind::AddrInUse => with_hint("set OUTRIGGER_ADDR to a free HOST:PORT"),
                    ErrorKind::AddrNotAvailable => with_hint("set OUTRIGGER_ADDR to rank 0's host"),
                    _ => error,
                };
                Err(JoinError::trying(format!("listen at {} as rank 0", config.root))(cause))
            }
        }
    }

    /// Whether this rank opens the root's address.
    fn listens(&self) -> bool {
        self.config.root_owner == RootOwner::RankZero && self.config.rank == 0
    }

    fn connect_to_root(&self, poller: &mut Poller) -> Result<Connection, JoinError> {
        let BootstrapConfig { root, root_owner, secret, .. } = self.config;
        let mut backoff = Duration::from_millis(2);
        let mut last = ConnectError::TimedOut;
        let mut addresses = vec![root.as_seen_by_owner()];
        let mut next_look_up = Duration::ZERO;
        loop {
            // A name may come to resolve, or to resolve to another address, while the job starts.
            if !self.listens() && self.deadline.stopwatch.elapsed() >= next_look_up {
                addresses.clear();
                match root.resolve(self.deadline) {
                    Ok(found) => addresses = found,
                    Err(error @ ConnectError::Unresolved(_)) => last = error,
                    Err(error) => return Err(self.root_error(error)),
                }
                next_look_up = self.deadline.after(LOOK_UP_INTERVAL).at;
                // A look-up that the deadline cut short would hide the real cause.
                if next_look_up + LOOK_UP_INTERVAL > self.deadline.at {
                    next_look_up = Duration::MAX;
                }
            }
            for address in &addresses {
                let deadline = self.deadline.after(self.time_left().min(ADDRESS_TIMEOUT));
                match connect(poller, address, secret, deadline) {
                    Ok(connection) => return Ok(connection),
                    Err(_) if let Some(reason) = self.own_root_failure() => {
                        return Err(JoinError::Refused(reason));
                    }
                    // An id's root listened before anyone had the id, so it has ended.
                    Err(ConnectError::Refused) if *root_owner == RootOwner::IdCreator => {
                        return Err(JoinError::Refused(format!(
                            "nothing listens at {address}: the unique id has been used, \
                             or the process that made it has ended"
                        )));
                    }
                    Err(ConnectError::TimedOut) if self.time_left().is_zero() => {}
                    Err(
                        error @ (ConnectError::Refused
                        | ConnectError::Broken(_)
                        | ConnectError::TimedOut),
                    ) => last = error,
                    Err(error) => return Err(self.root_error(error)),
                }
            }
            match self.deadline.next_sleep() {
                Ok(sleep) => poller.wait(backoff.min(sleep)),
                Err(ConnectError::TimedOut) => return Err(self.root_error(last)),
                Err(error) => return Err(self.root_error(error)),
            }
            backoff = backoff.saturating_mul(2);
        }
    }

    fn hello(&self, relay_port: u16) -> Result<ControlFrame, JoinError> {
        let JoinParams { settings, peer_info, heartbeat_timeout, .. } = self.params.clone();
        if peer_info.len() > MAX_PAYLOAD {
            let cause =
                format!("they take {} bytes, and the limit is {MAX_PAYLOAD}", peer_info.len());
            return Err(JoinError::trying("send this rank's addresses")(io::Error::other(cause)));
        }
        Ok(ControlFrame::Hello(Hello {
            size: self.config.size,
            join_timeout: self.params.join_timeout,
            time_left: self.time_left(),
            relay_port,
            heartbeat_timeout,
            settings,
            peer_info,
        }))
    }

    fn own_root_failure(&self) -> Option<String> {
        self.root.as_ref()?.failure()
    }

    fn time_left(&self) -> Duration {
        self.deadline.at.saturating_sub(self.deadline.stopwatch.elapsed())
    }

    fn root_error(&self, error: ConnectError) -> JoinError {
        let BootstrapConfig { root, root_owner, .. } = self.config;
        let advice = match root_owner {
            RootOwner::RankZero => root.advice(),
            RootOwner::IdCreator => {
                Some("OUTRIGGER_INTERFACE or `UniqueId::at` chooses an id's address".into())
            }
        };
        let mut error = self.connect_error(root_owner.name(), root.to_string(), error);
        if let (JoinError::Unreachable { cause, .. }, Some(advice)) = (&mut error, advice) {
            *cause += &format!("; {advice}");
        }
        error
    }

    fn connect_error(&self, host: &str, address: String, error: ConnectError) -> JoinError {
        let timed_out = matches!(error, ConnectError::TimedOut) || self.time_left().is_zero();
        let mut cause = match error {
            ConnectError::Cancelled => return JoinError::Cancelled,
            ConnectError::WrongSecret => return JoinError::WrongSecret { address },
            ConnectError::Local(error) => {
                return JoinError::trying(format!("connect to {host}"))(error);
            }
            ConnectError::Unresolved(why) => format!("the name does not resolve: {why}"),
            ConnectError::Refused => "nothing listens there".into(),
            ConnectError::Broken(error) => error.to_string(),
            ConnectError::TimedOut if address.starts_with('@') => "it is frozen".into(),
            ConnectError::TimedOut => NO_REPLY.into(),
            ConnectError::Foreign => "another program listens there".into(),
        };
        if timed_out {
            cause += &format!(" ({})", describe_join_timeout(self.params.join_timeout));
        }
        JoinError::Unreachable { host: host.into(), address, cause }
    }
}
