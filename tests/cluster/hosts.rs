//! Four hosts, each a network namespace with one Ethernet link to a switch in a fifth.
//!
//! The namespaces have no names and no way out, and vanish with the processes that hold them.

use crate::failures::{assert_ranks_outlive_rank_0, assert_survivors_name, at_once};
use crate::processes::{Process, command, greeting, start_all};
use crate::shrinking::assert_go_on_without;
use outrigger::Result;
use outrigger_tests::harness::{Need, Setup, Test, UCX};
use outrigger_tests::test;
use std::process::Command;
use std::time::Duration;

const HOSTS: usize = 4;
const SECRET: (&str, &str) = ("OUTRIGGER_SECRET", "the tests' own secret");
/// UCX lists the interfaces in `/sys`, which shows those of the namespace that mounted it.
const MOUNT_SYSFS: &str = "mount -t sysfs sysfs /sys";

const NAMESPACES: Need = Need {
    name: "netns",
    missing: || {
        let script = "ip link add switch type bridge && ip link add near type veth peer name far";
        let script = format!("{script} && {MOUNT_SYSFS}");
        match Command::new("unshare").args(["--net", "--mount", "sh", "-c", &script]).output() {
            Ok(output) if output.status.success() => None,
            Ok(output) => Some(String::from_utf8_lossy(&output.stderr).trim().into()),
            Err(error) => Some(format!("unshare: {error}")),
        }
    },
};

pub fn tests() -> Vec<Test> {
    let tests = [
        test!(ranks_are_mapped_on_their_host_and_use_ucx_beyond_it),
        test!(each_colour_of_a_split_spans_the_hosts),
        test!(an_all_reduce_crosses_the_network_once_for_each_host),
        test!(a_job_that_leaves_loopback_needs_the_secret),
        test!(the_relay_moves_to_another_host),
        test!(survivors_name_a_host_that_is_cut_off),
        test!(only_the_larger_side_of_a_cut_goes_on),
        test!(ucx_avoids_bridges_and_cards_that_reach_no_peer),
        test!(the_users_own_choice_of_devices_stands),
    ];
    let on_cpu = test!(the_relay_moves_to_a_rank_that_joined_over_loopback);
    let tests = tests.into_iter().map(|test| test.only(Setup::is_plain));
    let tests = tests.chain([on_cpu.only(|setup| setup.name == "cpu")]);
    tests.map(|test| test.needs(UCX).needs(NAMESPACES)).collect()
}

struct Namespace(Process);

impl Namespace {
    fn new() -> Self {
        let holder = Process::start(Command::new("unshare").args([
            "--net",
            "sh",
            "-c",
            "echo up; exec cat",
        ]));
        holder.expect("up");
        Self(holder)
    }

    fn entry(&self) -> String {
        format!("--net=/proc/{}/ns/net", self.0.id())
    }

    fn run(&self, script: &str) {
        let status = Command::new("nsenter").args([&self.entry(), "sh", "-ec", script]).status();
        assert!(status.unwrap().success(), "{script}");
    }

    /// UCX takes only links that are running, and the kernel may be a second late to say so.
    fn await_link(&self, name: &str) {
        self.run(&format!("for try in $(seq 100); do ip link show {name} | grep -q 'state UP' && exit; sleep 0.1; done; exit 1"));
    }
}

struct Cluster {
    switch: Namespace,
    hosts: [Namespace; HOSTS],
}

impl Cluster {
    fn new() -> Self {
        let (switch, hosts) = (Namespace::new(), std::array::from_fn(|_| Namespace::new()));
        switch.run("ip link add switch type bridge; ip link set switch up");
        for (index, host) in hosts.iter().enumerate() {
            let (port, pid) = (format!("port{index}"), host.0.id());
            switch.run(&format!("ip link add {port} type veth peer name eth0 netns {pid}; ip link set {port} master switch up"));
            host.run(&format!(
                "ip address add 10.77.0.{}/24 dev eth0; ip link set eth0 up; ip link set lo up",
                index + 1
            ));
            host.await_link("eth0");
        }
        Self { switch, hosts }
    }

    /// `size` ranks, spread over the hosts in blocks as `srun` would.
    fn job(&self, setup: &Setup, size: usize, program: &str) -> Vec<Command> {
        let each = size.div_ceil(HOSTS);
        let rank = |rank: usize| {
            let entry = self.hosts[rank / each].entry();
            let script = format!("{MOUNT_SYSFS} && exec \"$@\"");
            let prefix = ["nsenter", &entry, "unshare", "--mount", "sh", "-c", &script, "-"];
            let mut command = command(setup, &prefix, program);
            command
                .envs([
                    ("SLURM_JOB_ID", "7"),
                    ("SLURM_STEP_ID", "0"),
                    ("SLURM_STEP_NUM_NODES", "4"),
                ])
                .env("SLURM_STEP_NODELIST", "10.77.0.[1-4]")
                .env("SLURM_STEP_NUM_TASKS", size.to_string())
                .env("SLURM_PROCID", rank.to_string())
                .env("SLURM_LOCALID", (rank % each).to_string())
                // A namespace does not hide the machine's own RDMA devices.
                .env("UCX_TLS", "tcp,self");
            command
        };
        (0..size).map(rank).collect()
    }

    /// Gives every host a running link called `name` that leads nowhere. `address` is given the
    /// host's number, from 1.
    fn add_dead_end(&self, name: &str, is_bridge: bool, address: impl Fn(usize) -> String) {
        let create = if is_bridge {
            format!(
                "ip link add {name} type bridge; ip link add {name}p type veth peer name {name}x; ip link set {name}p master {name} up"
            )
        } else {
            format!("ip link add {name} type veth peer name {name}x")
        };
        for (number, host) in (1..).zip(&self.hosts) {
            let address = address(number);
            host.run(&format!("{create}; ip address add {address} dev {name}; ip link set {name} up; ip link set {name}x up"));
        }
        self.hosts.iter().for_each(|host| host.await_link(name));
    }

    /// The host's link stays up, and its packets vanish.
    fn cut_off(&self, host: usize) {
        self.switch.run(&format!("ip link set port{host} nomaster"));
    }
}

fn ranks_are_mapped_on_their_host_and_use_ucx_beyond_it(setup: &Setup) -> Result<()> {
    let cluster = Cluster::new();
    for (rank, process) in
        start_all(cluster.job(setup, 8, "greet"), &[SECRET]).into_iter().enumerate()
    {
        assert_eq!(process.succeeds(), greeting(rank, 8, "ucx", rank & !1..=rank | 1));
    }
    Ok(())
}

/// The first host's ranks join over loopback, so neither knows an address that the others can reach.
fn each_colour_of_a_split_spans_the_hosts(setup: &Setup) -> Result<()> {
    let cluster = Cluster::new();
    let mut commands = cluster.job(setup, 5, "split");
    for (rank, command) in commands.iter_mut().enumerate() {
        let root =
            ["first-host.invalid:4700", "127.0.0.1:4700"].get(rank).unwrap_or(&"10.77.0.1:4700");
        command.env("OUTRIGGER_ADDR", root);
    }
    for (rank, process) in start_all(commands, &[SECRET]).into_iter().enumerate() {
        assert_eq!(
            process.succeeds(),
            greeting(rank / 2, 3 - rank % 2, "ucx", rank / 2..=rank / 2)
        );
    }
    Ok(())
}

fn an_all_reduce_crosses_the_network_once_for_each_host(setup: &Setup) -> Result<()> {
    let cluster = Cluster::new();
    for process in start_all(cluster.job(setup, 8, "reduce"), &[SECRET]) {
        // A host sends 3/4 of the 512 KiB twice, and its two ranks share that.
        // The lanes' headers and signals add under 1%.
        let posted: u32 = process.succeeds().trim().parse().unwrap();
        assert!((384..388).contains(&posted), "{posted} KiB");
    }
    Ok(())
}

fn ucx_avoids_bridges_and_cards_that_reach_no_peer(setup: &Setup) -> Result<()> {
    let cluster = Cluster::new();
    cluster.add_dead_end("docker0", true, |_| "172.17.0.1/16".into());
    // By their addresses, these cards seem to share a network. UCX prefers their large packets.
    cluster.add_dead_end("data0", false, |host| format!("10.88.0.{host}/24"));
    cluster.hosts.iter().for_each(|host| host.run("ip link set data0 mtu 9000"));
    let variables = [SECRET, ("OUTRIGGER_TIMEOUT", "20s"), ("OUTRIGGER_JOIN_TIMEOUT", "120s")];
    for (rank, process) in
        start_all(cluster.job(setup, 8, "greet"), &variables).into_iter().enumerate()
    {
        assert_eq!(process.succeeds(), greeting(rank, 8, "ucx", rank & !1..=rank | 1));
    }
    Ok(())
}

fn the_users_own_choice_of_devices_stands(setup: &Setup) -> Result<()> {
    let cluster = Cluster::new();
    cluster.add_dead_end("data0", false, |host| format!("10.88.0.{host}/24"));
    let job = |device| {
        let timeouts = [("OUTRIGGER_TIMEOUT", "3s"), ("OUTRIGGER_JOIN_TIMEOUT", "120s")];
        let variables = [SECRET, timeouts[0], timeouts[1], ("UCX_NET_DEVICES", device)];
        start_all(cluster.job(setup, 2, "greet"), &variables)
    };
    // Left to itself, the job would work.
    job("data0").into_iter().for_each(|rank| rank.fails_with("rank"));
    Ok(())
}

fn a_job_that_leaves_loopback_needs_the_secret(setup: &Setup) -> Result<()> {
    let cluster = Cluster::new();
    for rank in start_all(cluster.job(setup, 2, "greet"), &[]) {
        rank.fails_with("export OUTRIGGER_SECRET=");
    }
    // An impostor neither takes rank 1's place nor keeps the real one from it.
    let job = || cluster.job(setup, 2, "greet").into_iter();
    let first = start_all(job().take(1), &[SECRET]).remove(0);
    let impostor = start_all(job().skip(1), &[(SECRET.0, "a guess at the secret")]).remove(0);
    impostor.fails_with("has another secret than this rank");
    start_all(job().skip(1), &[SECRET]).remove(0).succeeds();
    first.succeeds();
    Ok(())
}

fn the_relay_moves_to_another_host(setup: &Setup) -> Result<()> {
    let cluster = Cluster::new();
    assert_ranks_outlive_rank_0(start_all(cluster.job(setup, 3, "outlive"), &[SECRET]));
    Ok(())
}

/// Ranks 0 and 1 share a host. The relay moves to rank 1 or 2, at random.
fn the_relay_moves_to_a_rank_that_joined_over_loopback(setup: &Setup) -> Result<()> {
    let (cluster, hosts) = (Cluster::new(), ["first-host.invalid", "127.0.0.1", "10.77.0.1"]);
    let commands_for = |port: u16| {
        let mut commands = cluster.job(setup, 5, "outlive");
        commands.truncate(3);
        for (command, host) in commands.iter_mut().zip(hosts) {
            command
                .env("OUTRIGGER_ADDR", format!("{host}:{port}"))
                .env("SLURM_STEP_NUM_TASKS", "3");
        }
        commands
    };
    std::thread::scope(|scope| {
        for commands in (4700..4706).map(commands_for) {
            scope.spawn(|| assert_ranks_outlive_rank_0(start_all(commands, &[SECRET])));
        }
    });
    Ok(())
}

fn survivors_name_a_host_that_is_cut_off(setup: &Setup) -> Result<()> {
    at_once([2, 0], |victim| {
        let cluster = Cluster::new();
        let variables = [SECRET, ("OUTRIGGER_TIMEOUT", "6s"), ("OUTRIGGER_JOIN_TIMEOUT", "120s")];
        let ranks = start_all(cluster.job(setup, HOSTS, "circulate"), &variables);
        ranks.iter().for_each(|rank| rank.expect("running"));
        let alone = assert_survivors_name(ranks, victim, Duration::from_secs(6), |_| {
            cluster.cut_off(victim)
        });
        alone.fails_with("the peer is lost");
    });
    Ok(())
}

/// One case cuts off the host of rank 0, which is also that of the first bootstrap root.
fn only_the_larger_side_of_a_cut_goes_on(setup: &Setup) -> Result<()> {
    at_once([2, 0], |victim| {
        let cluster = Cluster::new();
        let variables = [
            SECRET,
            ("OUTRIGGER_TIMEOUT", "6s"),
            ("OUTRIGGER_JOIN_TIMEOUT", "120s"),
            ("SURVIVORS", "3"),
        ];
        let ranks = start_all(cluster.job(setup, HOSTS, "survive"), &variables);
        ranks.iter().for_each(|rank| rank.expect("running"));
        cluster.cut_off(victim);
        let mut alone = assert_go_on_without(ranks, &[victim], Duration::from_secs(12));
        alone.remove(0).fails_with("3 cannot be reached");
    });
    Ok(())
}
