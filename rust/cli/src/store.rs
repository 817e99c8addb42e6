//! The options that name a Valkey or Redis, and `import`.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use ratelimitly_proto::Id;
use ratelimitly_server::StateFile;
use ratelimitly_valkey::{Address, Settings};
use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use zeroize::Zeroizing;

use crate::{Usage, backup, terminal};

const PASSWORD: &str = "RATELIMITLY_STORE_PASSWORD";

#[derive(Args)]
pub struct StoreOptions {
    /// Keep everything in this Valkey or Redis: redis://[USER@]HOST[:PORT][/DB], or
    /// redis+sentinel://[USER@]HOST[:PORT],.../NAME[/DB]; rediss in place of redis is for TLS
    #[arg(long, value_name = "URL")]
    store: Option<String>,
    /// Keeps installations in one store apart
    #[arg(long, value_name = "TEXT", default_value = "ratelimitly", requires = "store", value_parser = prefix)]
    store_prefix: String,
    /// Take the store's password from this file instead of RATELIMITLY_STORE_PASSWORD
    #[arg(long, value_name = "FILE", requires = "store")]
    store_password_file: Option<PathBuf>,
    /// Trust the authorities in this PEM file instead of the system's
    #[arg(long, value_name = "FILE", requires = "store")]
    store_ca_file: Option<PathBuf>,
}

#[derive(Args)]
#[command(mut_arg("store", |store| store.required(true)))]
pub struct Import {
    /// A state file that no server is using, or a backup
    #[arg(value_name = "STATE")]
    from: PathBuf,
    #[command(flatten)]
    options: StoreOptions,
}

impl StoreOptions {
    pub fn settings(&self) -> Result<Option<Settings>> {
        // clap would quote a bad URL, and with it any password.
        let Some(url) = &self.store else { return Ok(None) };
        let address: Address = url.parse().map_err(Usage).context("--store")?;
        ensure!(
            address.is_tls || self.store_ca_file.is_none(),
            Usage("--store-ca-file needs a rediss URL")
        );
        let password = self.password()?;
        ensure!(
            address.user.is_none() || password.is_some(),
            "the store's user needs a password; set {PASSWORD} or --store-password-file"
        );
        let authorities = self.store_ca_file.as_deref().map(read_authorities).transpose()?;
        Ok(Some(Settings { address, prefix: self.store_prefix.clone(), password, authorities }))
    }

    fn password(&self) -> Result<Option<Zeroizing<String>>> {
        let Some(path) = &self.store_password_file else {
            let text = env::var_os(PASSWORD)
                .filter(|text| !text.is_empty())
                .map(|text| text.into_string());
            return Ok(text
                .transpose()
                .map_err(|_| anyhow!("{PASSWORD} is not UTF-8"))?
                .map(Zeroizing::new));
        };
        let text = read_text(path)?;
        let line = text.trim_end_matches(['\r', '\n']);
        ensure!(
            line.lines().count() == 1,
            "{}: it must have one line, with the password",
            path.display()
        );
        Ok(Some(Zeroizing::new(line.into())))
    }
}

impl Import {
    pub fn run(&self) -> Result<()> {
        let settings = self.options.settings()?.expect("clap requires it");
        let saved = StateFile::read(&self.from).with_context(|| self.from.display().to_string())?;
        let address = settings.address.to_string();
        let warnings = ratelimitly_valkey::import(&saved, settings)?;
        warnings.iter().for_each(|warning| terminal::eprint(format_args!("warning: {warning}")));
        Ok(terminal::print(format_args!("{address}: {}", backup::sizes(&saved)))?)
    }
}

/// Enough of a store's ID to tell it from another.
pub fn short(id: Id) -> String {
    id.to_string()[..8].into()
}

fn read_authorities(path: &Path) -> Result<Vec<u8>> {
    let (pem, mut trusted) = (read_text(path)?, RootCertStore::empty());
    CertificateDer::pem_slice_iter(pem.as_bytes())
        .try_for_each(|certificate| anyhow::Ok(trusted.add(certificate?)?))
        .with_context(|| format!("{}: a certificate is damaged", path.display()))?;
    ensure!(!trusted.is_empty(), "{}: it has no certificate in PEM", path.display());
    Ok(pem.as_bytes().into())
}

/// Without a byte-order mark.
fn read_text(path: &Path) -> Result<Zeroizing<String>> {
    let text = fs::read_to_string(path).with_context(|| path.display().to_string())?;
    Ok(Zeroizing::new(Zeroizing::new(text).trim_start_matches('\u{feff}').into()))
}

fn prefix(text: &str) -> Result<String, &'static str> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte));
    let is_usable = is_plain && (1..=64).contains(&text.len());
    is_usable.then(|| text.into()).ok_or("must be 1 to 64 letters, digits or any of -_.:")
}
