//! Requests to S3, or to a store that speaks its protocol. Each blocks.
//!
//! The keys come from the environment and nowhere else, so no request goes to a cloud's metadata address.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::buffered::BufWriter;
use object_store::path::Path as Key;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use xxhash_rust::xxh3::xxh3_64;

use super::blob::FileId;
use super::{Blob, SCHEME, Version, block_on, root_cause};

/// An object has at most 10,000 parts.
const PART_BYTES: usize = 16 << 20;
const READ_BYTES: usize = 8 << 20;

type Bucket = Arc<dyn ObjectStore>;

#[cfg(feature = "s3")]
fn connect(bucket: &str) -> Result<Bucket, String> {
    use object_store::aws::AmazonS3Builder;
    let variable = |names: &[&str]| {
        names.iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    };
    let (Some(id), Some(secret)) = (variable(&["AWS_ACCESS_KEY_ID"]), variable(&["AWS_SECRET_ACCESS_KEY"]))
    else {
        return Err("S3 needs keys; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY".to_owned());
    };
    let retry_timeout = std::time::Duration::from_secs(20);
    let mut builder = AmazonS3Builder::new()
        .with_bucket_name(bucket)
        .with_access_key_id(id)
        .with_secret_access_key(secret)
        .with_region(
            variable(&["AWS_REGION", "AWS_DEFAULT_REGION"]).unwrap_or_else(|| "us-east-1".to_owned()),
        )
        .with_retry(object_store::RetryConfig { max_retries: 4, retry_timeout, ..Default::default() });
    if let Some(token) = variable(&["AWS_SESSION_TOKEN"]) {
        builder = builder.with_token(token);
    }
    if let Some(endpoint) = variable(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"]) {
        if !reqwest::Url::parse(&endpoint).is_ok_and(|url| ["http", "https"].contains(&url.scheme())) {
            return Err("AWS_ENDPOINT_URL must be a URL, such as http://127.0.0.1:8333".to_owned());
        }
        builder = builder.with_allow_http(endpoint.starts_with("http://")).with_endpoint(endpoint);
    }
    builder.build().map(|store| Arc::new(store) as Bucket).map_err(|cause| cause.to_string())
}

#[cfg(not(feature = "s3"))]
fn connect(_: &str) -> Result<Bucket, String> {
    Err("this build reads no `s3://` path; turn on the crate's feature `s3`".to_owned())
}

/// The bucket and the key of a path, or why it has none.
pub(crate) fn parse(path: &Path) -> Result<(&str, Key), String> {
    let rest = path.to_str().and_then(|path| path.strip_prefix(SCHEME)).unwrap_or_default();
    let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
    let is_named = bucket.starts_with(|first: char| first.is_ascii_alphanumeric())
        && bucket.chars().all(|char| char.is_ascii_alphanumeric() || "._-".contains(char));
    match Key::parse(key) {
        Ok(key) if is_named => Ok((bucket, key)),
        _ => Err("expected s3://bucket/key, with no empty part, `.` or `..`".to_owned()),
    }
}

/// Fails if no request for `path` could be made. It makes none.
pub(crate) fn check(path: &Path) -> Result<(), String> {
    locate(path).map(drop).map_err(|cause| cause.to_string())
}

fn locate(path: &Path) -> io::Result<(Bucket, Key)> {
    static BUCKETS: LazyLock<Mutex<HashMap<String, Bucket>>> = LazyLock::new(Mutex::default);
    let invalid = |why| io::Error::new(ErrorKind::InvalidInput, why);
    let ((name, key), mut buckets) = (parse(path).map_err(invalid)?, BUCKETS.lock());
    if !buckets.contains_key(name) {
        buckets.insert(name.to_owned(), connect(name).map_err(invalid)?);
    }
    Ok((Arc::clone(&buckets[name]), key))
}

/// A failure that says nothing of an object's content.
pub(super) fn outage(why: &str) -> io::Error {
    io::Error::new(ErrorKind::ConnectionAborted, why)
}

pub(crate) fn is_outage(cause: &io::Error) -> bool {
    cause.kind() == ErrorKind::ConnectionAborted
}

/// The client's own text nests the request, its retries and a page of XML.
fn failure(cause: object_store::Error) -> io::Error {
    let text = cause.to_string();
    let code =
        text.split_once("<Code>").and_then(|(_, rest)| rest.split_once("</Code>")).map(|(code, _)| code);
    let keys = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and what they may do";
    match (&cause, code) {
        (_, Some("NoSuchBucket")) => outage("there is no such bucket; create it"),
        (object_store::Error::NotFound { .. }, _) => ErrorKind::NotFound.into(),
        (_, Some(code @ ("AccessDenied" | "InvalidAccessKeyId" | "SignatureDoesNotMatch"))) => {
            outage(&format!("the store says {code}; {keys}"))
        }
        (object_store::Error::PermissionDenied { .. } | object_store::Error::Unauthenticated { .. }, _) => {
            outage(&format!("the store refuses the request; {keys}"))
        }
        (_, Some(code)) => outage(&format!("the store says {code}")),
        (_, None) => outage(&format!("{}; check AWS_ENDPOINT_URL and AWS_REGION", root_cause(&cause))),
    }
}

fn request<T: Send + 'static, F: Future<Output = object_store::Result<T>> + Send + 'static>(
    path: &Path,
    make: impl FnOnce(Bucket, Key) -> F,
) -> io::Result<T> {
    let (bucket, key) = locate(path)?;
    block_on(make(bucket, key))?.map_err(failure)
}

/// A listing has finer times than an object's own headers, and some stores quote a tag in only one of them.
fn version_of(meta: &ObjectMeta) -> Version {
    let tag = meta.e_tag.as_deref().unwrap_or_default().trim_matches('"');
    Version {
        id: FileId { inode: xxh3_64(meta.location.as_ref().as_bytes()), born_ns: xxh3_64(tag.as_bytes()) },
        bytes: meta.size,
        modified_ns: meta.last_modified.timestamp().max(0) as u64 * 1_000_000_000,
    }
}

pub(super) fn head(path: &Path) -> io::Result<Version> {
    if locate(path)?.1.is_root() {
        return Err(ErrorKind::NotFound.into());
    }
    request(path, async |bucket, key| bucket.head(&key).await.map(|meta| version_of(&meta)))
}

/// Some bytes of an object, if it is still as it was `listed`.
pub(super) fn read(path: &Path, listed: Version, range: Range<u64>) -> io::Result<Bytes> {
    let (options, wanted) = (GetOptions::new().with_range(Some(range.clone())), range.end - range.start);
    let read = request(path, async |bucket, key| {
        let found = bucket.get_opts(&key, options).await?;
        Ok((version_of(&found.meta).id, found.bytes().await?))
    });
    match read {
        Ok((id, bytes)) if id == listed.id && bytes.len() as u64 == wanted => Ok(bytes),
        Err(cause) if cause.kind() != ErrorKind::NotFound => Err(cause),
        _ => Err(outage("it was replaced or removed while it was read")),
    }
}

fn below(folder: &Key, key: &Key) -> String {
    key.as_ref()[folder.as_ref().len()..].trim_start_matches('/').to_owned()
}

/// The objects under `folder` at any depth, by their names below it. An empty one may stand for a folder, and is left out.
pub(crate) fn list(folder: &Path) -> io::Result<Vec<(String, Version)>> {
    let mut found: Vec<_> = request(folder, async |bucket, key| {
        let all: Vec<_> = bucket.list(Some(&key)).try_collect().await?;
        Ok(all
            .iter()
            .filter(|meta| meta.size > 0)
            .map(|meta| (below(&key, &meta.location), version_of(meta)))
            .collect())
    })?;
    found.sort_by(|a: &(String, _), b| a.0.cmp(&b.0));
    Ok(found)
}

/// Removes the objects that have these `names` below `folder`.
pub(crate) fn remove(folder: &Path, names: impl IntoIterator<Item = String>) -> io::Result<()> {
    let keys =
        names.into_iter().map(|name| Ok(locate(&folder.join(name))?.1)).collect::<io::Result<Vec<_>>>()?;
    request(folder, async |bucket, _| {
        bucket.delete_stream(stream::iter(keys).map(Ok).boxed()).try_collect::<Vec<_>>().await.map(drop)
    })
}

/// All of an object.
pub(crate) fn reader(path: &Path) -> io::Result<impl Read + use<>> {
    Ok(BufReader::with_capacity(READ_BYTES, Blob::open(path, head(path)?)?.reader(0)))
}

/// Copies a file to an object, which shows whole or not at all.
pub(crate) fn upload(file: &Path, path: &Path) -> io::Result<()> {
    let mut upload = Upload::begin(path)?;
    io::copy(&mut BufReader::with_capacity(READ_BYTES, File::open(file)?), &mut upload)?;
    upload.finish()
}

/// An object that is being written. Unless it is finished, nothing of it shows.
pub(crate) struct Upload(Option<BufWriter>);

impl Upload {
    pub(crate) fn begin(path: &Path) -> io::Result<Self> {
        let (bucket, key) = locate(path)?;
        Ok(Self(Some(BufWriter::with_capacity(bucket, key, PART_BYTES).with_max_concurrency(2))))
    }

    pub(crate) fn finish(mut self) -> io::Result<()> {
        let mut writer = self.0.take().ok_or(ErrorKind::BrokenPipe)?;
        block_on(async move { writer.shutdown().await })?
            .map_err(|cause| cause.downcast().map_or_else(|other| other, failure))
    }
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (mut writer, own) = (self.0.take().ok_or(ErrorKind::BrokenPipe)?, Bytes::copy_from_slice(bytes));
        let (written, writer) = block_on(async move { (writer.put(own).await, writer) })?;
        self.0 = Some(writer);
        written.map(|()| bytes.len()).map_err(failure)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(mut writer) = self.0.take() {
            // The store keeps the parts of an upload until it hears this.
            drop(block_on(async move { writer.abort().await }));
        }
    }
}
