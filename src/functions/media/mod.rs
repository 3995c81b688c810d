//! Images and audio, from the bytes of their files.

#[cfg(feature = "audio")]
mod clip;
mod crop;
#[cfg(feature = "audio")]
pub(super) mod decode_audio;
pub(super) mod decode_image;
mod files;
mod image_file;
pub(super) mod info;
