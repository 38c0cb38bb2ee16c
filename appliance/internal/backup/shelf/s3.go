//go:build linux

package shelf

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net/url"
	"path"
	"strings"
	"sync"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"gopkg.in/ini.v1"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/backup"
	"github.com/berth/berth/internal/bounded"
)

// partSize is all of an upload that is in memory. S3's 10,000 parts then hold more than a backup does.
const partSize = 5 << 20

type bucket struct {
	client *minio.Client
	config.S3
}

// OpenS3 returns a shelf in a bucket, with the keys that its files hold now. It dials nothing.
func OpenS3(cfg config.S3) (_ Shelf, done func(), err error) {
	if cfg.CredentialsFile != "" {
		if cfg.AccessKey, cfg.SecretKey, err = readCredentials(cfg.CredentialsFile); err != nil {
			return nil, nil, fmt.Errorf("read s3.credentialsFile: %w", err)
		}
	}
	endpoint, err := url.Parse(cfg.Endpoint)
	if err != nil {
		return nil, nil, fmt.Errorf("use s3.endpoint: %w", err)
	}
	secure := endpoint.Scheme == "https"
	transport, err := minio.DefaultTransport(secure)
	if err != nil {
		return nil, nil, err
	}
	if secure && cfg.CAFile != "" {
		if transport.TLSClientConfig.RootCAs, err = readAuthorities(cfg.CAFile); err != nil {
			return nil, nil, fmt.Errorf("read s3.caFile: %w", err)
		}
	}
	client, err := minio.New(endpoint.Host, &minio.Options{
		Creds: credentials.NewStaticV4(cfg.AccessKey, cfg.SecretKey, ""), Secure: secure, Region: cfg.Region, MaxRetries: 3,
		Transport: bounded.Transport{RoundTripper: transport, Max: bounded.MaxAnswer},
	})
	if err != nil {
		return nil, nil, fmt.Errorf("use s3.endpoint: %w", err)
	}
	return bucket{client, cfg}, transport.CloseIdleConnections, nil
}

// readCredentials does not use the S3 library's reader, which would run a program that the file names.
func readCredentials(file string) (access, secret string, err error) {
	text, err := backup.ReadKeyFile(file)
	if err != nil {
		return "", "", err
	}
	// The parser's message would quote a line.
	if parsed, err := ini.LoadSources(ini.LoadOptions{Insensitive: true, IgnoreInlineComment: true}, []byte(text)); err == nil {
		access, secret = parsed.Section("default").Key("aws_access_key_id").Value(), parsed.Section("default").Key("aws_secret_access_key").Value()
	}
	if access == "" || secret == "" {
		return "", "", fmt.Errorf("%s needs the lines aws_access_key_id = ... and aws_secret_access_key = ..., at its top or under [default]", file)
	}
	return access, secret, nil
}

func readAuthorities(file string) (*x509.CertPool, error) {
	text, err := backup.ReadKeyFile(file)
	pool := x509.NewCertPool()
	if err == nil && !pool.AppendCertsFromPEM([]byte(text)) {
		err = fmt.Errorf("%s holds no certificate in PEM form", file)
	}
	return pool, err
}

func (b bucket) key(folder, name string) string { return path.Join(b.Prefix, folder) + "/" + name }

func (b bucket) failed(step string, err error) error {
	return fmt.Errorf("%s bucket %s at %s: %w", step, b.Bucket, b.Endpoint, err)
}

func (b bucket) put(ctx context.Context, folder, name string, write func(io.Writer) error) (string, error) {
	from, to := io.Pipe()
	var writing sync.WaitGroup
	var errWrite error
	writing.Go(func() {
		if errWrite = write(to); errWrite != nil {
			// The library takes an error that says "unexpected EOF" for the end of the data, and would complete the upload.
			to.CloseWithError(errors.New("the backup failed"))
		}
		to.Close()
	})
	_, err := b.client.PutObject(ctx, b.Bucket, b.key(folder, name), from, -1,
		minio.PutObjectOptions{PartSize: partSize, ContentType: "application/octet-stream", SendContentMd5: true})
	from.Close()
	writing.Wait()
	switch {
	case errWrite != nil && !errors.Is(errWrite, io.ErrClosedPipe):
		return "", errWrite
	case err != nil:
		return "", b.failed("write to", err)
	}
	return "s3://" + b.Bucket + "/" + b.key(folder, name), nil
}

func (b bucket) list(ctx context.Context, folder string) (names []string, err error) {
	prefix := b.key(folder, "")
	for object := range b.client.ListObjectsIter(ctx, b.Bucket, minio.ListObjectsOptions{Prefix: prefix}) {
		if object.Err != nil {
			return nil, b.failed("list", object.Err)
		}
		names = append(names, strings.TrimPrefix(object.Key, prefix))
	}
	return names, ctx.Err()
}

func (b bucket) remove(ctx context.Context, folder, name string) error {
	if err := b.client.RemoveObject(ctx, b.Bucket, b.key(folder, name), minio.RemoveObjectOptions{}); err != nil {
		return b.failed("delete from", err)
	}
	return nil
}
