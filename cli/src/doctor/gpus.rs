//! What the driver's answers mean for Outrigger.

use super::driver::{Gpu, Survey, Trouble};
use super::finding::Finding;
use serde_json::json;

const OLDEST_CAPABILITY: (i32, i32) = (8, 0);

pub fn is_usable(gpu: &Gpu) -> bool {
    gpu.capability >= OLDEST_CAPABILITY
}

pub fn build(has_gpu: bool) -> Finding {
    let (version, cuda) = (env!("CARGO_PKG_VERSION"), cfg!(feature = "cuda"));
    let finding = match (cuda, has_gpu) {
        (true, _) => Finding::ok(format!("{version}, with the CPU and CUDA back ends")),
        (false, false) => Finding::ok(format!("{version}, with the CPU back end")),
        (false, true) => Finding::missing(
            format!("{version}, built without the CUDA back end, so it cannot use the GPU"),
            "build or install it again with `--features cuda`",
        ),
    };
    finding.with(json!({ "version": version, "cuda": cuda }))
}

pub fn driver(survey: &Result<Survey, Trouble>) -> Finding {
    match survey {
        Ok(Survey { cuda, .. }) => {
            let cuda = format!("{}.{}", cuda / 1000, cuda % 1000 / 10);
            let version = std::fs::read_to_string("/sys/module/nvidia/version").ok();
            let version = version.as_deref().map(str::trim);
            let named = version.map_or(String::new(), |version| format!(" {version}"));
            Finding::ok(format!("NVIDIA{named}, for CUDA {cuda}"))
                .with(json!({ "version": version, "cuda": cuda }))
        }
        Err(Trouble::NoGpu) => Finding::ok("NVIDIA's is installed"),
        Err(Trouble::NotInstalled(why)) => Finding::missing(
            why,
            "install NVIDIA's driver; start a container with `--gpus all`. The CPU back end needs none",
        ),
        Err(Trouble::Call(why)) => Finding::failed(
            why,
            "see whether `nvidia-smi` works. Reboot after a driver's upgrade, and keep CUDA's \
             stubs folder out of LD_LIBRARY_PATH",
        ),
    }
}

pub fn list(gpus: &[Gpu]) -> Finding {
    let (mut lines, mut facts) = (Vec::new(), Vec::new());
    for (ordinal, gpu) in gpus.iter().enumerate() {
        let Gpu { name, capability: (major, minor), multiprocessors, memory_bytes, .. } = gpu;
        lines.push(format!(
            "{ordinal}: {name}, sm_{major}{minor}, {multiprocessors} multiprocessors, {} GiB{}",
            memory_bytes >> 30,
            if is_usable(gpu) { "" } else { " (too old)" }
        ));
        facts.push(json!({
            "name": name,
            "capability": format!("{major}.{minor}"),
            "multiprocessors": multiprocessors,
            "memory_bytes": memory_bytes,
            "usable": is_usable(gpu),
        }));
    }
    let finding = if gpus.is_empty() {
        let remedy = match std::env::var("CUDA_VISIBLE_DEVICES") {
            Ok(value) => {
                format!("CUDA_VISIBLE_DEVICES is {value:?}, which may hide them; unset it")
            }
            Err(_) => {
                "use a machine or a job with an NVIDIA GPU, or stay on the CPU back end".into()
            }
        };
        Finding::missing("none", remedy)
    } else if gpus.iter().all(is_usable) {
        Finding::ok(lines.join("\n"))
    } else {
        let remedy = "Outrigger needs sm_80 or later; hide older GPUs with CUDA_VISIBLE_DEVICES";
        Finding::missing(lines.join("\n"), remedy)
    };
    finding.with(json!({ "gpus": facts }))
}

pub fn peer_access(gpus: &[Gpu]) -> Finding {
    let mut gaps = Vec::new();
    for (ordinal, gpu) in (0..).zip(gpus) {
        let cut_off = |other: &i32| *other != ordinal && !gpu.peers.contains(other);
        let others: Vec<_> = (0..gpus.len() as i32).filter(cut_off).collect();
        if !others.is_empty() {
            gaps.push(format!("GPU {ordinal} cannot map the memory of {others:?}"));
        }
    }
    let finding = match (gpus.len(), gaps.is_empty()) {
        (0 | 1, _) => Finding::ok("not needed with fewer than two GPUs"),
        (_, true) => Finding::ok("every GPU can map every other's memory"),
        (_, false) => Finding::missing(
            gaps.join("\n"),
            "choose GPUs that `nvidia-smi topo -p2p r` shows as OK, or set OUTRIGGER_TRANSPORT=ucx",
        ),
    };
    finding.with(json!({ "peers": gpus.iter().map(|gpu| &gpu.peers).collect::<Vec<_>>() }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gpu(major: i32, peers: &[i32]) -> Gpu {
        let (name, peers) = ("A \"GPU\"".into(), peers.into());
        Gpu { name, capability: (major, 0), multiprocessors: 80, memory_bytes: 16 << 30, peers }
    }

    #[test]
    fn an_old_gpu_is_named() {
        let report = list(&[gpu(9, &[]), gpu(7, &[])]).to_json();
        assert_eq!(report["status"], "missing");
        assert!(
            report["summary"]
                .as_str()
                .unwrap()
                .ends_with("sm_70, 80 multiprocessors, 16 GiB (too old)")
        );
        assert_eq!(list(&[gpu(8, &[])]).to_json()["status"], "ok");
    }

    #[test]
    fn gpus_without_peer_access_are_named() {
        assert_eq!(peer_access(&[gpu(9, &[1]), gpu(9, &[0])]).to_json()["status"], "ok");
        let report = peer_access(&[gpu(9, &[1, 2]), gpu(9, &[0, 2]), gpu(9, &[0])]).to_json();
        assert_eq!(report["summary"], "GPU 2 cannot map the memory of [1]");
    }
}
