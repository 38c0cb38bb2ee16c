//go:build linux

package target

import (
	"context"
	"crypto/x509"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path"
	"strings"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"golang.org/x/sync/errgroup"
	"gopkg.in/ini.v1"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/backup"
	"github.com/berth/berth/internal/bounded"
)

type bucket struct {
	client *minio.Core
	config.S3
}

// OpenS3 returns a target in a bucket, with the keys that its files hold now. It dials nothing.
func OpenS3(cfg config.S3) (_ Target, done func(), err error) {
	transport, err := minio.DefaultTransport(true)
	if err != nil {
		return nil, nil, err
	}
	opened, err := openBucket(cfg, transport)
	return opened, transport.CloseIdleConnections, err
}

func openBucket(cfg config.S3, transport *http.Transport) (_ bucket, err error) {
	keys := credentials.NewStaticV4(cfg.AccessKey, cfg.SecretKey, "")
	if cfg.CredentialsFile != "" {
		if keys, err = readCredentials(cfg.CredentialsFile); err != nil {
			return bucket{}, fmt.Errorf("read s3.credentialsFile: %w", err)
		}
	}
	endpoint, err := url.Parse(cfg.Endpoint)
	if err != nil {
		return bucket{}, fmt.Errorf("use s3.endpoint: %w", err)
	}
	secure := endpoint.Scheme == "https"
	if secure && cfg.CAFile != "" {
		if transport.TLSClientConfig.RootCAs, err = readAuthorities(cfg.CAFile); err != nil {
			return bucket{}, fmt.Errorf("read s3.caFile: %w", err)
		}
	}
	client, err := minio.NewCore(endpoint.Host, &minio.Options{
		Creds: keys, Secure: secure, Region: cfg.Region, MaxRetries: 3,
		Transport: boundedAnswers{transport},
	})
	if err != nil {
		return bucket{}, fmt.Errorf("use s3.endpoint: %w", err)
	}
	return bucket{client, cfg}, nil
}

// readCredentials does not use the S3 library's reader, which would run a program that the file names.
func readCredentials(file string) (*credentials.Credentials, error) {
	text, err := backup.ReadKeyFile(file)
	if err != nil {
		return nil, err
	}
	// The parser's message would quote a line.
	if parsed, err := ini.LoadSources(ini.LoadOptions{Insensitive: true, IgnoreInlineComment: true}, []byte(text)); err == nil {
		value := func(key string) string { return parsed.Section("default").Key(key).Value() }
		if access, secret := value("aws_access_key_id"), value("aws_secret_access_key"); access != "" && secret != "" {
			return credentials.NewStaticV4(access, secret, value("aws_session_token")), nil
		}
	}
	return nil, fmt.Errorf("%s needs the lines aws_access_key_id = ... and aws_secret_access_key = ..., at its top or under [default]", file)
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
	to := &upload{ctx: ctx, bucket: b, key: b.key(folder, name)}
	err := write(to)
	if err == nil {
		err = to.complete()
	}
	if err != nil {
		to.abort()
		return "", err
	}
	return "s3://" + b.Bucket + "/" + b.key(folder, name), nil
}

func (b bucket) get(ctx context.Context, folder, name string) (io.ReadCloser, error) {
	body, _, _, err := b.client.GetObject(ctx, b.Bucket, b.key(folder, name), minio.GetObjectOptions{})
	if err != nil {
		return nil, b.failed("read from", err)
	}
	return body, nil
}

func (b bucket) list(ctx context.Context, folder string, visit func(name string)) error {
	prefix := b.key(folder, "")
	for object := range b.client.ListObjectsIter(ctx, b.Bucket, minio.ListObjectsOptions{Prefix: prefix}) {
		if object.Err != nil {
			return b.failed("list", object.Err)
		}
		visit(strings.TrimPrefix(object.Key, prefix))
	}
	return ctx.Err()
}

func (b bucket) remove(ctx context.Context, folder string, names []string) error {
	// Google Cloud Storage has no request that deletes several.
	requests, ctx := errgroup.WithContext(ctx)
	requests.SetLimit(parallelRequests)
	for _, name := range names {
		requests.Go(func() error {
			return b.client.RemoveObject(ctx, b.Bucket, b.key(folder, name), minio.RemoveObjectOptions{})
		})
	}
	if err := requests.Wait(); err != nil {
		return b.failed("delete from", err)
	}
	return nil
}

// boundedAnswers limits the answers that the library reads whole. A list of chunks may be longer, and is read line by line.
type boundedAnswers struct{ http.RoundTripper }

func (b boundedAnswers) RoundTrip(r *http.Request) (*http.Response, error) {
	limit := int64(bounded.MaxAnswer)
	if r.Method == http.MethodGet && strings.HasSuffix(r.URL.Path, listExtension) {
		limit = maxList
	}
	return bounded.Transport{RoundTripper: b.RoundTripper, Max: limit}.RoundTrip(r)
}
