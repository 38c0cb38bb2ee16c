//go:build linux

package sshgateway

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/crypto/ssh"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/gateway/service"
	"github.com/berth/berth/appliance/internal/guestssh"
	"github.com/berth/berth/appliance/internal/tenant"
	"github.com/berth/berth/internal/refusal"
)

var errAway = errors.New("your account or this gateway cannot be read now: try again")

// A login finds out who one connection is. Only the first user name that it gives counts.
type login struct {
	*server
	// These are read once, at the first key.
	via    *service.Service
	did    string
	keys   tenant.SSHKeys
	failed error
	// told is the last refusal that the user was shown.
	told string
}

func (l *login) config(ctx context.Context) *ssh.ServerConfig {
	config := &ssh.ServerConfig{
		ServerVersion: "SSH-2.0-Berth", MaxAuthTries: 20,
		PublicKeyCallback: func(conn ssh.ConnMetadata, key ssh.PublicKey) (*ssh.Permissions, error) {
			return nil, l.tell(l.claims(ctx, conn.User(), key))
		},
		// Only the holder of a key learns how this gateway stands to the account.
		VerifiedPublicKeyCallback: func(ssh.ConnMetadata, ssh.PublicKey, *ssh.Permissions, string) (*ssh.Permissions, error) {
			err := l.via.Admit(ctx, l.did)
			if err == nil {
				_, err = l.via.Settings(ctx, l.did)
			}
			return nil, l.tell(l.explain(err))
		},
	}
	config.AddHostKey(l.hostKey)
	return config
}

// claims returns nil if the repo of an account claims a key.
func (l *login) claims(ctx context.Context, user string, key ssh.PublicKey) error {
	if l.did == "" && l.failed == nil {
		l.failed = l.lookUp(ctx, user)
	}
	if l.failed != nil {
		return l.failed
	}
	if slices.ContainsFunc(l.keys.Items, func(claimed tenant.SSHKey) bool { return claimed.Key == guestssh.Line(key) }) {
		return nil
	}
	if l.via.Gateway().Spec.Profile == api.NetworkProfile {
		return fmt.Errorf("this account does not list the key %s: the market's operator adds it to ssh.authorizedKeys", ssh.FingerprintSHA256(key))
	}
	return fmt.Errorf("your account does not list the key %s: add it under Account at %s", ssh.FingerprintSHA256(key), l.via.Way.URL)
}

func (l *login) lookUp(ctx context.Context, user string) error {
	if l.via = l.gateway(); l.via == nil {
		return errAway
	}
	found, err := l.via.Network.Identity(ctx, strings.TrimPrefix(user, "@"))
	if err != nil {
		return fmt.Errorf("the account %.80q was not found: log in with your handle, as in ssh ann.bsky.social@HOST, or try again", user)
	}
	l.did = found.DID.String()
	if l.keys, err = l.via.SSHKeys(ctx, l.did); err != nil {
		return errAway
	}
	return nil
}

// tell has the client show an error, once.
func (l *login) tell(err error) error {
	if err == nil || err.Error() == l.told {
		return err
	}
	l.told = err.Error()
	return &ssh.BannerError{Err: err, Message: "berth: " + l.told + "\n"}
}

// explain returns an error that is fit for a user. A cause that is no refusal may name this machine's files and addresses.
func (s *server) explain(err error) error {
	if refused := refusal.As(err); refused != nil {
		return errors.New(refused.Message)
	} else if err != nil {
		s.Log.Warn("cannot serve an SSH connection", "err", err)
		return errAway
	}
	return nil
}
