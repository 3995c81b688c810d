//! The clients of a table, and the one thread that moves their bytes. All end when the session is
//! dropped.

use std::collections::HashMap;
use std::future::Future;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};

use super::address::Service;
use super::client::{Client, WebConnections, most_requests};
use super::config::Config;
use super::failure::{StoreResult, is_unreachable, may_pass};
use crate::error::{Error, Result};
use crate::task::CancelToken;

/// Each request has this long to itself, so a consumer's pause uses up nothing.
const RETRY_TIME: Duration = Duration::from_secs(180);
/// A host that has never answered is most likely misspelt.
const FIRST_CONTACT_TIME: Duration = Duration::from_secs(3);
const MIN_ATTEMPTS: u32 = 4;
const POLL: Duration = Duration::from_millis(50);

pub(super) struct Session {
    process: u32,
    /// By bucket.
    clients: HashMap<String, Client>,
    web: WebConnections,
    runtime: tokio::runtime::Handle,
    requests: Arc<Semaphore>,
    has_answered: Arc<AtomicBool>,
    thread: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Session {
    fn start() -> StoreResult<Self> {
        let failed = |cause: std::io::Error| object_store::Error::Generic {
            store: "client",
            source: cause.into(),
        };
        let (stop, stopped) = oneshot::channel();
        let (started, has_started) = mpsc::channel();
        // The runtime is made and dropped on its own thread, since the caller may be inside
        // another.
        let thread = std::thread::Builder::new().name("sql-loader-io".into()).spawn(move || {
            match tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .max_blocking_threads(2)
                .build()
            {
                Err(cause) => drop(started.send(Err(cause))),
                Ok(runtime) => {
                    let _ = started.send(Ok(runtime.handle().clone()));
                    let _ = runtime.block_on(stopped);
                    runtime.shutdown_timeout(POLL);
                }
            }
        });
        let thread = Some((stop, thread.map_err(failed)?));
        Ok(Self {
            clients: HashMap::new(),
            web: WebConnections::default(),
            process: std::process::id(),
            runtime: has_started.recv().map_err(std::io::Error::other).flatten().map_err(failed)?,
            requests: Arc::new(Semaphore::new(most_requests())),
            has_answered: Arc::default(),
            thread,
        })
    }

    pub fn client(
        &mut self,
        service: Service,
        bucket: &str,
        config: &Config,
    ) -> StoreResult<Client> {
        if let Some(client) = self.clients.get(bucket) {
            return Ok(client.clone());
        }
        let client = Client::connect(service, bucket, config, &self.web)?;
        self.clients.insert(bucket.into(), client.clone());
        Ok(client)
    }

    /// Starts a request, which is made again for as long as it fails in a way that may pass.
    pub fn request<T: Send + 'static, F: Future<Output = StoreResult<T>> + Send>(
        &self,
        client: Client,
        attempt: impl Fn(Client) -> F + Send + 'static,
    ) -> Pending<T> {
        let requests = Arc::clone(&self.requests);
        let has_answered = Arc::clone(&self.has_answered);
        self.spawn(async move {
            let _turn = requests.acquire().await;
            let (start, mut attempts) = (Instant::now(), 0);
            loop {
                let error = match attempt(client.clone()).await {
                    Err(error) if may_pass(&error) => error,
                    outcome => {
                        has_answered.store(true, Ordering::Relaxed);
                        return outcome;
                    }
                };
                has_answered.fetch_or(!is_unreachable(&error), Ordering::Relaxed);
                attempts += 1;
                let is_known = has_answered.load(Ordering::Relaxed);
                let time = if is_known { RETRY_TIME } else { FIRST_CONTACT_TIME };
                if start.elapsed() > time && (attempts >= MIN_ATTEMPTS || !is_known) {
                    return Err(error);
                }
                tracing::debug!(attempts, "a request to a store failed, and is made again");
                // The clock's low digits keep ranks that failed together from coming back together.
                let jitter = 0.5 + f64::from(start.elapsed().subsec_nanos() % 1000) / 2000.0;
                tokio::time::sleep(Duration::from_millis(25 << attempts.min(9)).mul_f64(jitter))
                    .await;
            }
        })
    }

    fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = StoreResult<T>> + Send + 'static,
    ) -> Pending<T> {
        let (sender, outcome) = mpsc::channel();
        let task = self.runtime.spawn(async move { drop(sender.send(task.await)) });
        Pending { outcome, task: task.abort_handle() }
    }
}

/// A session that starts when it is first needed, and again in a forked child.
#[derive(Default)]
pub(super) struct LazySession(Mutex<Option<Session>>);

impl LazySession {
    pub fn with<T>(&self, job: impl FnOnce(&mut Session) -> StoreResult<T>) -> StoreResult<T> {
        let mut session = self.0.lock();
        forget_inherited(&mut session);
        match &mut *session {
            Some(session) => job(session),
            None => job(session.insert(Session::start()?)),
        }
    }
}

impl Drop for LazySession {
    fn drop(&mut self) {
        forget_inherited(self.0.get_mut());
    }
}

/// After a fork the thread is gone, and the sockets are the parent's to close.
fn forget_inherited(session: &mut Option<Session>) {
    std::mem::forget(session.take_if(|session| session.process != std::process::id()));
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

/// A request in flight, which dropping cancels.
pub(super) struct Pending<T> {
    outcome: mpsc::Receiver<StoreResult<T>>,
    task: tokio::task::AbortHandle,
}

impl<T> Pending<T> {
    pub fn wait(self, cancel: &CancelToken) -> Result<StoreResult<T>> {
        loop {
            match self.outcome.recv_timeout(POLL) {
                Ok(outcome) => return Ok(outcome),
                Err(mpsc::RecvTimeoutError::Timeout) => cancel.check()?,
                Err(mpsc::RecvTimeoutError::Disconnected) => {
                    cancel.check()?;
                    return Err(Error::io("use a store", "its client stopped")
                        .with_help("check the endpoint and the credentials for stray characters"));
                }
            }
        }
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        self.task.abort();
    }
}
