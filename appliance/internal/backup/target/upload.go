//go:build linux

package target

import (
	"bytes"
	"context"
	"crypto/md5"
	"encoding/base64"
	"time"

	"github.com/minio/minio-go/v7"
)

// partSize is all of an upload that is in memory. S3's 10,000 parts then hold more than a backup does, whose volumes are apart.
const partSize = 5 << 20

const contentType = "application/octet-stream"

// An upload is a writer that sends an object in parts. The library's PutObject would send one of unknown size to
// Google Cloud Storage in a single chunked request, without a checksum.
type upload struct {
	ctx    context.Context
	bucket bucket
	key    string

	// id is empty until the first part is sent.
	id      string
	pending []byte
	parts   []minio.CompletePart
}

func (u *upload) Write(data []byte) (int, error) {
	for rest := data; len(rest) > 0; {
		if len(u.pending) == partSize {
			if err := u.sendPart(); err != nil {
				return len(data) - len(rest), err
			}
		}
		n := min(len(rest), partSize-len(u.pending))
		u.pending, rest = append(u.pending, rest[:n]...), rest[n:]
	}
	return len(data), nil
}

func (u *upload) sendPart() (err error) {
	b := u.bucket
	if u.id == "" {
		if u.id, err = b.client.NewMultipartUpload(u.ctx, b.Bucket, u.key, minio.PutObjectOptions{ContentType: contentType}); err != nil {
			return b.failed("write to", err)
		}
	}
	number := len(u.parts) + 1
	part, err := b.client.PutObjectPart(u.ctx, b.Bucket, u.key, u.id, number, bytes.NewReader(u.pending), int64(len(u.pending)),
		minio.PutObjectPartOptions{Md5Base64: u.checksum()})
	if err != nil {
		return b.failed("write to", err)
	}
	u.parts, u.pending = append(u.parts, minio.CompletePart{PartNumber: number, ETag: part.ETag}), u.pending[:0]
	return nil
}

func (u *upload) checksum() string {
	sum := md5.Sum(u.pending)
	return base64.StdEncoding.EncodeToString(sum[:])
}

// sendWhole takes one request where parts would take three.
func (u *upload) sendWhole() error {
	b := u.bucket
	_, err := b.client.PutObject(u.ctx, b.Bucket, u.key, bytes.NewReader(u.pending), int64(len(u.pending)), u.checksum(), "", minio.PutObjectOptions{ContentType: contentType})
	if err != nil {
		return b.failed("write to", err)
	}
	return nil
}

func (u *upload) complete() error {
	if u.id == "" {
		return u.sendWhole()
	}
	if err := u.sendPart(); err != nil {
		return err
	}
	if _, err := u.bucket.client.CompleteMultipartUpload(u.ctx, u.bucket.Bucket, u.key, u.id, u.parts, minio.PutObjectOptions{}); err != nil {
		return u.bucket.failed("write to", err)
	}
	return nil
}

// abort removes the parts, also after the upload's context has ended.
func (u *upload) abort() {
	if u.id == "" {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(u.ctx), 5*time.Second)
	defer cancel()
	_ = u.bucket.client.AbortMultipartUpload(ctx, u.bucket.Bucket, u.key, u.id) // the bucket's own expiry takes what is left
}
