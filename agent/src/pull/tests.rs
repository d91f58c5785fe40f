use kbuild_cache::keys::SigningKey;
use kbuild_store::Digest;

use super::*;
use crate::config::SecretRef;

fn key(byte: u8) -> SigningKey {
    SigningKey::from_seed(&[byte; 32]).unwrap()
}

#[test]
fn no_changed_or_missing_byte_makes_another_pointer() {
    let (root, deploy, layout) = (key(1), key(2), Layout::new("demo", "web"));
    let mut pointer = Pointer::new(Voucher::issue(&root, "demo", deploy.public(), 1), "web");
    pointer.stable = Some(Digest::of(b"release"));
    let bytes = pointer.sign(&deploy).unwrap();
    let read = |bytes: &[u8]| Pointer::verify(bytes, root.public(), &layout).ok();
    assert_eq!(read(&bytes), Some(pointer));
    for at in 0..bytes.len() - 1 {
        let mut flipped = bytes.clone();
        flipped[at] ^= 1;
        assert_eq!((read(&flipped), read(&bytes[..at])), (None, None), "{at}");
    }
}

#[test]
fn a_sealed_value_opens_only_with_its_key_and_under_its_name() {
    let secret = |version: &str| SecretRef {
        name: "token".into(),
        version: version.into(),
    };
    let key = PoolKey::generate().unwrap();
    let sealed = key.seal(&secret("1"), b"hunter2").unwrap();
    assert!(!sealed.windows(7).any(|bytes| bytes == b"hunter2"));
    let key = PoolKey::parse(&key.to_text()).unwrap();
    assert_eq!(key.seal(&secret("1"), b"hunter2").unwrap(), sealed);
    assert_eq!(key.open(&secret("1"), &sealed).unwrap(), b"hunter2");
    assert!(key.open(&secret("2"), &sealed).is_err());
    assert!(key.open(&secret("1"), &sealed[..5]).is_err());
    let other = PoolKey::generate().unwrap();
    assert!(other.open(&secret("1"), &sealed).is_err());
}

#[test]
fn a_status_counts_only_under_its_own_name_and_key() {
    let (signer, layout) = (key(1), Layout::new("demo", "web"));
    let status = NodeStatus {
        cluster: "demo".into(),
        pool: "web".into(),
        name: "web-1".into(),
        ..NodeStatus::default()
    };
    let bytes = status.sign(&signer).unwrap();
    let read = |key: &SigningKey, name| NodeStatus::verify(&bytes, key.public(), &layout, name);
    assert_eq!(read(&signer, "web-1").unwrap(), status);
    assert!(read(&signer, "web-2").is_err() && read(&key(2), "web-1").is_err());
}

#[test]
fn polls_are_spread_out_and_back_off_within_bounds() {
    let seconds = |troubles, is_new, chance| {
        puller::pause(std::time::Duration::from_secs(60), troubles, is_new, chance).as_secs()
    };
    assert_eq!([0.0, 1.0].map(|chance| seconds(0, false, chance)), [45, 75]);
    assert_eq!(
        [1, 2, 3, 999].map(|n| seconds(n, false, 0.5)),
        [120, 240, 300, 300]
    );
    assert_eq!([1, 2, 3, 999].map(|n| seconds(n, true, 0.5)), [2, 4, 8, 60]);
}
