//! Where the demo's bytes come from.

use anyhow::{Context, Result, bail};
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::Path;

pub struct Input {
    reader: Box<dyn Read + Send>,
    /// For messages.
    pub name: String,
    /// The length, if it is known ahead. It only informs the progress line.
    pub expected: Option<u64>,
    /// Of the file, if there is one.
    pub metadata: Option<Metadata>,
}

impl Input {
    /// A file, pipe or device, or standard input for `-`.
    pub fn open(path: &Path) -> Result<Self> {
        let (name, file) = match path.as_os_str() == "-" {
            true => {
                ("standard input".into(), io::stdin().as_fd().try_clone_to_owned().map(File::from))
            }
            false => (format!("{path:?}"), File::open(path)),
        };
        let opened = file.and_then(|file| Ok((file.metadata()?, file)));
        let (metadata, file) = opened.with_context(|| format!("cannot read {name}"))?;
        if metadata.is_dir() {
            bail!("cannot read {name}: it is a directory");
        }
        let expected = Some(metadata.len()).filter(|&len| metadata.is_file() && len > 0);
        Ok(Self { reader: Box::new(file), name, expected, metadata: Some(metadata) })
    }

    /// `len` random bytes.
    pub fn random(len: u64) -> Self {
        let reader = Box::new(Noise(fastrand::Rng::with_seed(len)).take(len));
        Self { reader, name: "random bytes".into(), expected: Some(len), metadata: None }
    }

    /// Fills `batch`, unless the input ends first. Returns how much it read.
    pub fn fill(&mut self, batch: &mut [u8]) -> Result<usize> {
        let mut len = 0;
        while len < batch.len() {
            match self.reader.read(&mut batch[len..]) {
                Ok(0) => break,
                Ok(read) => len += read,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error).context(format!("cannot read {}", self.name)),
            }
        }
        Ok(len)
    }
}

struct Noise(fastrand::Rng);

impl Read for Noise {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.fill(into);
        Ok(into.len())
    }
}
