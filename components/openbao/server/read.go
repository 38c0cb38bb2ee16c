//go:build linux

package server

import (
	"context"
	"errors"
	"fmt"
	"strings"

	bao "github.com/openbao/openbao/api/v2"
)

// errAway is what a tenant is told. The cause may name the host's files and servers.
var errAway = errors.New("the vault is not running: its operator sees why with `berth cluster get`")

func (s *Server) reader() (*bao.Client, error) {
	if s.State().Err != nil {
		return nil, errAway
	}
	return s.client(*s.token.Load())
}

// Read returns a version of a secret, or with 0 the newest, and its custom metadata. data is nil if there is none.
func (s *Server) Read(ctx context.Context, key string, version int) (data, metadata map[string]any, err error) {
	client, err := s.reader()
	if err != nil {
		return nil, nil, err
	}
	secret, err := client.KVv2(Mount).GetVersion(ctx, key, version)
	if errors.Is(err, bao.ErrSecretNotFound) {
		return nil, nil, nil
	} else if err != nil {
		return nil, nil, explain(err)
	}
	return secret.Data, secret.CustomMetadata, nil
}

// List returns the names in a folder, which is empty or ends in a slash. So do the names of folders.
func (s *Server) List(ctx context.Context, folder string) (names []string, err error) {
	client, err := s.reader()
	if err != nil {
		return nil, err
	}
	names, err = list(ctx, client, folder)
	return names, explain(err)
}

func list(ctx context.Context, client *bao.Client, folder string) (names []string, err error) {
	answer, err := client.Logical().ListWithContext(ctx, Mount+"/metadata/"+folder)
	if err != nil || answer == nil {
		return nil, err
	}
	found, _ := answer.Data["keys"].([]any)
	for _, name := range found {
		names = append(names, fmt.Sprint(name))
	}
	return names, nil
}

// explain leaves out the addresses behind the front.
func explain(err error) error {
	if refused, ok := errors.AsType[*bao.ResponseError](err); ok {
		return fmt.Errorf("the vault answers %d: %s", refused.StatusCode, strings.Join(strings.Fields(strings.Join(refused.Errors, " ")), " "))
	} else if err != nil {
		return errors.New("the vault did not answer")
	}
	return nil
}
