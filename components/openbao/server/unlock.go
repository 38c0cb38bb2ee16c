//go:build linux

package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	bao "github.com/openbao/openbao/api/v2"

	"github.com/berth/berth/components/process"
	"github.com/berth/berth/internal/retry"
)

// Mount is the path of the server's one secrets engine, KV version 2.
const Mount = "secret"

const (
	pollInterval = 50 * time.Millisecond
	policyName   = "owner"
	policy       = `path "` + Mount + `/*" { capabilities = ["create", "read", "update", "patch", "delete", "list"] }`
)

func (s *Server) client(token string) (*bao.Client, error) {
	client, err := bao.NewClient(&bao.Config{Address: "https://" + serverName, HttpClient: &http.Client{Transport: s.transport}, DisableEnvironment: true, DisableRedirects: true})
	if err != nil {
		return nil, fmt.Errorf("make a client for the vault: %w", err)
	}
	client.SetToken(token)
	return client, nil
}

// reach waits for the process to answer, and returns a client with the root token.
func (s *Server) reach(ctx context.Context) (root *bao.Client, sealed bool, err error) {
	if root, err = s.client(s.keys.RootToken); err != nil {
		return nil, false, err
	}
	err = s.await(ctx, "reach the vault", func() error {
		seal, err := root.Sys().SealStatusWithContext(ctx)
		sealed = err == nil && seal.Sealed
		return err
	})
	return root, sealed, err
}

// unlock brings a process that runs to serve, and gets a new token for the owner's requests.
func (s *Server) unlock(ctx context.Context) error {
	root, sealed, err := s.reach(ctx)
	switch {
	case err != nil:
	case !s.keys.complete():
		var fresh keys
		if fresh, err = s.initialise(ctx, root); err == nil {
			err = s.takeKeys(ctx, fresh)
		}
	case sealed:
		if err = s.unseal(ctx, root, s.keys.UnsealKey); err == nil {
			err = s.awaitMount(ctx, root)
		}
	}
	if err != nil {
		return err
	}
	// A batch token is stored nowhere, so one for each check costs nothing and never needs a renewal.
	return s.await(ctx, "get a token of the vault", func() error {
		made, err := root.Auth().Token().CreateOrphanWithContext(ctx, &bao.TokenCreateRequest{Type: "batch", Policies: []string{policyName}, NoDefaultPolicy: true, TTL: "1h"})
		if err != nil {
			return err
		}
		token, err := made.TokenID()
		if err == nil {
			s.token.Store(&token)
		}
		return err
	})
}

func (s *Server) initialise(ctx context.Context, root *bao.Client) (keys, error) {
	made, err := root.Sys().InitWithContext(ctx, &bao.InitRequest{SecretShares: 1, SecretThreshold: 1})
	if err == nil && len(made.Keys) != 1 {
		err = errors.New("it gave no unseal key")
	}
	if err != nil {
		return keys{}, fmt.Errorf("initialise the vault: %w", err)
	}
	fresh := keys{UnsealKey: made.Keys[0], RootToken: made.RootToken}
	root.SetToken(fresh.RootToken)
	if err := s.unseal(ctx, root, fresh.UnsealKey); err != nil {
		return keys{}, err
	}
	if err := s.await(ctx, "write the owner's policy", func() error { return root.Sys().PutPolicyWithContext(ctx, policyName, policy) }); err != nil {
		return keys{}, err
	}
	if err := root.Sys().MountWithContext(ctx, Mount, &bao.MountInput{Type: "kv", Options: map[string]string{"version": "2"}}); err != nil {
		return keys{}, fmt.Errorf("mount the vault's secrets engine: %w", err)
	}
	return fresh, s.awaitMount(ctx, root)
}

func (s *Server) takeKeys(ctx context.Context, fresh keys) error {
	if err := s.store(ctx, s.options.Keys.Put, fresh); err != nil {
		return err
	}
	s.keys = fresh
	return nil
}

func (s *Server) unseal(ctx context.Context, root *bao.Client, key string) error {
	seal, err := root.Sys().UnsealWithContext(ctx, key)
	if err == nil && seal.Sealed {
		err = errors.New("it stays sealed")
	}
	if err != nil {
		return fmt.Errorf("unseal the vault: %w", err)
	}
	return nil
}

// awaitMount waits out the moment after it is loaded in which the engine refuses requests.
func (s *Server) awaitMount(ctx context.Context, root *bao.Client) error {
	return s.await(ctx, "reach the vault's secrets engine", func() error {
		_, err := root.Logical().ReadWithContext(ctx, Mount+"/config")
		return err
	})
}

// await repeats a step until it succeeds, the process ends or ctx does.
func (s *Server) await(ctx context.Context, step string, try func() error) error {
	delays := retry.Policy{First: pollInterval, Max: time.Second}.Backoff()
	delays.Multiplier = 1.125 // a start takes a second or two, and should be noticed soon after
	for {
		err := try()
		if err == nil {
			return nil
		}
		select {
		case <-s.process.Done():
			return fmt.Errorf("the vault's process ended (%w); its log ends: %s", cmp.Or(s.process.Wait(context.WithoutCancel(ctx)), errors.New("exit status 0")),
				process.LastLine(s.options.LogFile))
		case <-ctx.Done():
			return fmt.Errorf("%s (%w): %w", step, context.Cause(ctx), err)
		case <-time.After(delays.NextBackOff()):
		}
	}
}
