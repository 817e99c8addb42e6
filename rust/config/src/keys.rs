//! Where a key is kept. White space around it is ignored.

use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use ratelimitly_proto::{ApiKey, KeyError};
use zeroize::Zeroizing;

use crate::problem::{Problem, quoted};
use crate::syntax::read_text;
use crate::value::Field;

const MAX_KEY_FILE: usize = 4096;

pub fn read_key_file(path: &Path) -> Result<ApiKey, Problem> {
    let text = read_text(path, MAX_KEY_FILE)?;
    match text.trim_ascii() {
        [] => Err(Problem::new(path.display(), "the file is empty")),
        key => ApiKey::parse(key).map_err(|error| Problem::new(path.display(), error)),
    }
}

/// `None` if the environment variable is unset or empty.
pub fn read_key_variable(name: &OsStr) -> Option<Result<ApiKey, KeyError>> {
    let text = Zeroizing::new(std::env::var_os(name)?.into_vec());
    Some(text.trim_ascii()).filter(|key| !key.is_empty()).map(ApiKey::parse)
}

/// The key that `auth_key_file` names. A relative path starts at `folder`.
pub(crate) fn from_file(
    field: &Field,
    folder: &Path,
    assumed: Option<ApiKey>,
) -> Result<ApiKey, Problem> {
    let path = folder.join(OsStr::from_bytes(field.nonempty()?));
    assumed.map_or_else(|| read_key_file(&path), Ok).map_err(|error| field.problem(error))
}

/// The key that `auth_key_env` names.
pub(crate) fn from_variable(field: &Field, assumed: Option<ApiKey>) -> Result<ApiKey, Problem> {
    let name = field.nonempty()?;
    if !name.iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_') {
        return Err(
            field.problem("must be a variable's name, such as RATELIMITLY_AUTH_KEY, with no $")
        );
    }
    match assumed.map(Ok).or_else(|| read_key_variable(OsStr::from_bytes(name))) {
        Some(key) => key.map_err(|error| field.problem(format!("{}: {error}", quoted(name)))),
        None => Err(field.problem(format!(
            "the environment variable {} is not set; nginx keeps it for workers and for a binary \
             upgrade only if an env directive names it",
            quoted(name)
        ))),
    }
}
