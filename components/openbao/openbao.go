// Package openbao keeps Berth's secrets in a KV version 2 mount of an OpenBao server.
package openbao

import (
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"strings"
	"time"

	bao "github.com/openbao/openbao/api/v2"

	"github.com/berth/berth/components/vault"
	"github.com/berth/berth/internal/bounded"
)

const (
	// prefix keeps Berth's secrets apart from others in the mount.
	prefix = "berth/"
	// field holds a secret in base64, since KV stores JSON.
	field = "value"
)

// Options name a server and the way in.
type Options struct {
	Address string
	// TokenFile is read again at each renewal, so that an agent may replace the token.
	TokenFile string
	// CAFile verifies the server. Empty means the system's roots.
	CAFile string
	Mount  string
	Log    *slog.Logger
}

type store struct {
	Options
	client *bao.Client
	token  *tokenKeeper
}

// Open returns the vault and renews its token until ctx ends. A server that is sealed or away is no error
// here: Check and each use report it.
func Open(ctx context.Context, options Options) (vault.Vault, error) {
	cfg := bao.NewConfig()
	cfg.Address, cfg.Timeout, cfg.MaxRetries = options.Address, 10*time.Second, 0
	if options.CAFile != "" {
		authorities, err := bounded.File(options.CAFile)
		if err == nil {
			// The library would take an empty file for the wish to trust the system's authorities.
			err = cfg.ConfigureTLS(&bao.TLSConfig{CACertBytes: append(authorities, '\n')})
		}
		if err != nil {
			return nil, fmt.Errorf("read vault.openbao.caFile: %w", err)
		}
	}
	client, err := bao.NewClient(cfg)
	if err != nil {
		return nil, fmt.Errorf("use vault.openbao.address: %w", err)
	}
	// NewClient keeps cfg, and needs the plain transport in it.
	cfg.HttpClient.Transport = bounded.Transport{RoundTripper: cfg.HttpClient.Transport, Max: bounded.MaxAnswer}
	s := &store{Options: options, client: client, token: &tokenKeeper{Options: options, client: client}}
	if err := s.token.load(); err != nil {
		return nil, err
	}
	go s.token.keep(ctx)
	return s, nil
}

// TokenAlert says that the token of a vault from Open will run out, or is not being renewed. Otherwise it is empty.
func TokenAlert(v vault.Vault) string {
	if s, ok := v.(*store); ok {
		return *cmp.Or(s.token.alert.Load(), new(string))
	}
	return ""
}

func (s *store) Get(ctx context.Context, path string) ([]byte, error) {
	secret, err := s.client.KVv2(s.Mount).Get(ctx, prefix+path)
	if errors.Is(err, bao.ErrSecretNotFound) || err == nil && secret.Data == nil {
		// A mount that is gone answers the same way, and that must not pass for an absent secret.
		return nil, cmp.Or(s.Check(ctx), vault.ErrNotFound)
	} else if err != nil {
		return nil, s.explain("read secret "+path, err)
	}
	encoded, isText := secret.Data[field].(string)
	decoded, err := base64.StdEncoding.DecodeString(encoded)
	if !isText || err != nil {
		return nil, fmt.Errorf("secret %s has no field %q in base64: roll it back to the version that Berth wrote", path, field)
	}
	return decoded, nil
}

func (s *store) Create(ctx context.Context, path string, secret []byte) error {
	// The library's signature takes the record untyped.
	_, err := s.client.KVv2(s.Mount).Put(ctx, prefix+path, map[string]any{field: secret}, bao.WithCheckAndSet(0))
	if answered(err, http.StatusBadRequest, "check-and-set") {
		return vault.ErrExists
	}
	return s.explain("write secret "+path, err)
}

func (s *store) Put(ctx context.Context, path string, secret []byte) error {
	_, err := s.client.KVv2(s.Mount).Put(ctx, prefix+path, map[string]any{field: secret})
	return s.explain("write secret "+path, err)
}

func (s *store) Delete(ctx context.Context, path string) error {
	return s.explain("delete secret "+path, s.client.KVv2(s.Mount).DeleteMetadata(ctx, prefix+path))
}

// Check asks for the mount in the way that any token with a right inside it may.
func (s *store) Check(ctx context.Context) error {
	mount, err := s.client.Logical().ReadWithContext(ctx, "sys/internal/ui/mounts/"+s.Mount)
	if err != nil {
		return s.explain("find mount "+s.Mount, err)
	}
	if mount != nil {
		if options, _ := mount.Data["options"].(map[string]any); options["version"] == "2" {
			return nil
		}
	}
	return fmt.Errorf("%s at %s is not a KV version 2 mount: run `bao secrets enable -path=%[1]s kv-v2`", s.Mount, s.Address)
}

func (o Options) explain(step string, err error) error {
	switch {
	case err == nil:
		return nil
	case answered(err, http.StatusServiceUnavailable, "sealed"):
		return fmt.Errorf("%w: run `bao operator unseal` on %s", vault.ErrSealed, o.Address)
	case answered(err, http.StatusForbidden, ""):
		return fmt.Errorf("%s: %s refused the token in %s: it has expired, lacks the policy, or the mount does not exist", step, o.Address, o.TokenFile)
	}
	return fmt.Errorf("%s: %w", step, err)
}

func answered(err error, status int, text string) bool {
	response, ok := errors.AsType[*bao.ResponseError](err)
	return ok && response.StatusCode == status && strings.Contains(strings.Join(response.Errors, " "), text)
}
