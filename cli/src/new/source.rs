//! Where a new project takes Outrigger from.

use anyhow::{Context, Result, bail, ensure};
use std::fmt;
use std::path::Path;

pub enum Source {
    /// The registry that this program came from.
    Release,
    Git(String),
    /// The absolute path of a checkout.
    Checkout(String),
}

impl Source {
    /// Where this program's own source is.
    pub fn own() -> Result<Self> {
        let package = Path::new(env!("CARGO_MANIFEST_DIR"));
        // Cargo writes this file into a package, and only there.
        if package.join("Cargo.toml.orig").exists() {
            return Ok(Self::Release);
        }
        // Cargo marks the clones that `cargo install --git` makes, and may delete them at any time.
        let is_lasting = !package.join("../.cargo-ok").exists();
        Self::checkout(&package.join(".."))
            .ok()
            .filter(|_| is_lasting)
            .context("say where Outrigger is, with --git URL or --path DIR")
    }

    pub fn checkout(folder: &Path) -> Result<Self> {
        let found = absolute(folder)?;
        let holds = |name: &&str| Path::new(&found).join(name).join("Cargo.toml").is_file();
        ensure!(
            ["host", "device", "build"].iter().all(holds),
            "{folder:?} is not the top of a checkout of Outrigger, with host/, device/ and build/"
        );
        Ok(Self::Checkout(found))
    }

    /// Takes what `git clone` takes. Cargo itself knows only URLs.
    pub fn git(address: &str) -> Result<Self> {
        let address = address.trim();
        if address.contains("://") {
            return Ok(Self::Git(address.into()));
        }
        if Path::new(address).is_dir() {
            let mut url = "file://".to_owned();
            for byte in absolute(address.as_ref())?.bytes() {
                match byte.is_ascii_alphanumeric() || b"/-_.".contains(&byte) {
                    true => url.push(byte.into()),
                    false => url += &format!("%{byte:02X}"),
                }
            }
            return Ok(Self::Git(url));
        }
        match address.split_once(':') {
            Some((host, path)) if !host.is_empty() && !host.contains('/') => {
                Ok(Self::Git(format!("ssh://{host}/{}", path.trim_start_matches('/'))))
            }
            _ => bail!("{address:?} is neither a git URL nor a folder"),
        }
    }

    /// The dependency, in TOML, on the crate that a checkout has in `folder`.
    pub fn dependency(&self, folder: &str) -> String {
        // A JSON string is a TOML string too.
        let quoted = |text: &str| serde_json::Value::from(text).to_string();
        match self {
            Self::Release => quoted(env!("CARGO_PKG_VERSION")),
            Self::Git(url) => format!("{{ git = {} }}", quoted(url)),
            Self::Checkout(top) => format!("{{ path = {} }}", quoted(&format!("{top}/{folder}"))),
        }
    }
}

fn absolute(folder: &Path) -> Result<String> {
    let found = folder.canonicalize().with_context(|| format!("cannot find {folder:?}"))?;
    let text = found.to_str().with_context(|| format!("Cargo needs {found:?} to be UTF-8"))?;
    Ok(text.into())
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Release => write!(f, "release {}", env!("CARGO_PKG_VERSION")),
            Self::Git(place) | Self::Checkout(place) => f.write_str(place),
        }
    }
}
