//! Signing for Secure Boot, as a step after the reproducible one. It changes only the ESP: the
//! kernel's command line is signed with it, and names the hash that dm-verity holds the root to.

pub mod pe;
mod pkcs7;

use anyhow::{Context, Result};
use kbuild_store::{Built, Digest, Graph, Step};

use crate::disk::esp;
use crate::image::Image;
use crate::listing::{self, Listing};

/// Its output is an [`Image`].
pub const SIGN: Step = Step {
    kind: "sign",
    version: 1,
};

/// An RSA key and its certificate. The key stays with whoever implements this.
pub trait Signer {
    /// In DER.
    fn certificate(&self) -> &[u8];

    /// The certificate's issuer in DER, and the content of its serial number.
    fn issuer_and_serial(&self) -> (&[u8], &[u8]);

    /// By PKCS #1 v1.5 with SHA-256, in which a message has just one signature.
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>>;
}

/// `image` with each program on its ESP signed. The store must hold its objects.
pub fn sign(graph: &Graph, image: &Image, signer: &dyn Signer) -> Result<Built<Image>> {
    let (store, certificate) = (graph.store(), Digest::of(signer.certificate()));
    let built = graph.run(SIGN, &(image, certificate), || {
        let mut signed = image.clone();
        signed.disk = esp::edit(store, &image.disk, |path, file| {
            if path.to_ascii_lowercase().ends_with(".efi") {
                let signed = pe::sign(store, file, signer);
                *file = signed.with_context(|| format!("cannot sign {path}"))?;
            }
            Ok(())
        })?;
        signed.id = signed.disk.open(store)?.content_id()?;
        Ok(signed)
    })?;
    let mut contents = Listing::read(store, image.id)?;
    (contents.settings).insert("secure_boot".into(), certificate.short());
    listing::register(store, built.value.id, contents.put(store)?)?;
    Ok(built)
}
