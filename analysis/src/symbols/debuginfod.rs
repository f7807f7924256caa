//! Fetches debug files from debuginfod servers, into the cache that GDB and perf also use.
//!
//! `curl` does the transfer, so the system's certificates and proxy settings apply, as they do for
//! elfutils' own client.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::names::printable;

/// As in elfutils, an empty file in the cache records for this long that no server had the file.
const MISS_LIFETIME: Duration = Duration::from_secs(600);
const DEFAULT_TIMEOUT_SECONDS: u32 = 90;

/// The debuginfod servers to ask, and where to keep what they send.
#[derive(Clone, Debug)]
pub struct Debuginfod {
    /// Servers that fail are dropped, so that each costs one timeout and not one for every object.
    urls: Arc<Mutex<Vec<String>>>,
    cache: PathBuf,
    timeout_seconds: u32,
}

impl Debuginfod {
    /// `urls` are separated by white space. A server is given up after `timeout_seconds` of silence.
    pub fn new(urls: &str, cache: PathBuf, timeout_seconds: u32) -> Self {
        // The variable may also hold settings such as `ima:enforcing`.
        let urls = urls.split_whitespace().filter(|word| !word.starts_with("ima:"));
        let urls = urls.map(|url| url.trim_end_matches('/').to_owned()).collect();
        Debuginfod { urls: Arc::new(Mutex::new(urls)), cache, timeout_seconds }
    }

    /// Follows `DEBUGINFOD_URLS`, `DEBUGINFOD_CACHE_PATH` and `DEBUGINFOD_TIMEOUT`. Without the
    /// first there is no client.
    pub fn from_environment() -> Option<Self> {
        let urls = env::var("DEBUGINFOD_URLS").ok().filter(|urls| !urls.trim().is_empty())?;
        let path = |name| env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
        let cache = path("DEBUGINFOD_CACHE_PATH").or_else(|| {
            let caches = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
            Some(caches?.join("debuginfod_client"))
        })?;
        let timeout = env::var("DEBUGINFOD_TIMEOUT").ok().and_then(|it| it.parse().ok());
        Some(Self::new(&urls, cache, timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS)))
    }

    fn urls(&self) -> std::sync::MutexGuard<'_, Vec<String>> {
        self.urls.lock().expect("no panic happens under this lock")
    }

    /// Whether the server had the file.
    fn get(&self, url: &str, to: &Path) -> Result<bool, String> {
        let timeout = self.timeout_seconds.to_string();
        let output = Command::new("curl")
            .args(["--disable", "--silent", "--show-error", "--fail", "--location", "--globoff"])
            .args(["--proto", "=http,https,file", "--write-out", "%{http_code}"])
            .args(["--connect-timeout", &timeout, "--speed-time", &timeout, "--url", url])
            .arg("--output")
            .arg(to)
            .stdin(Stdio::null())
            .output()
            .map_err(|error| format!("cannot run curl ({error}); install it"))?;
        const NO_SUCH_LOCAL_FILE: i32 = 37;
        match output.status.code() {
            Some(0) => Ok(true),
            Some(NO_SUCH_LOCAL_FILE) => Ok(false),
            _ if output.stdout == b"404" => Ok(false),
            _ => Err(printable(output.stderr.trim_ascii()) + "; check DEBUGINFOD_URLS"),
        }
    }
}

/// The cached debug file for a build id, if a server has one that `matches`.
pub(super) fn fetch(
    client: &Debuginfod,
    build_id: &str,
    matches: impl Fn(&Path) -> bool,
) -> Result<Option<PathBuf>, String> {
    let folder = client.cache.join(build_id);
    let cached = folder.join("debuginfo");
    if matches(&cached) {
        return Ok(Some(cached));
    }
    let miss = fs::metadata(&cached).ok().filter(|metadata| metadata.len() == 0);
    let miss_age = miss.and_then(|metadata| metadata.modified().ok()?.elapsed().ok());
    let urls = client.urls().clone();
    if miss_age.is_some_and(|age| age < MISS_LIFETIME) || urls.is_empty() {
        return Ok(None);
    }

    let unwritable = |error| format!("cannot write to {}: {error}", client.cache.display());
    fs::create_dir_all(&folder).map_err(unwritable)?;
    let download = tempfile::NamedTempFile::new_in(&folder).map_err(unwritable)?;
    let mut problem = None;
    for server in urls {
        match client.get(&format!("{server}/buildid/{build_id}/debuginfo"), download.path()) {
            Ok(true) if matches(download.path()) => {
                download.persist(&cached).map_err(|failure| unwritable(failure.error))?;
                return Ok(Some(cached));
            }
            Ok(true) => problem = Some(format!("a server sent the wrong file for {build_id}")),
            Ok(false) => {}
            Err(error) => {
                client.urls().retain(|url| *url != server);
                problem = Some(error);
            }
        }
    }
    match problem {
        Some(problem) => Err(problem),
        None => File::create(&cached).map(|_| None).map_err(unwritable),
    }
}
