//go:build linux

// Package sshgateway runs the SSH server of each SshGateway. Each connection is relayed to a VM that is rented as the
// account that logged in. The controller in controller/sshgateway decides which servers run.
package sshgateway

import (
	"context"
	"crypto/ed25519"
	"encoding/pem"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"

	"golang.org/x/crypto/ssh"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/gateway/service"
	"github.com/berth/berth/appliance/internal/guestssh"
	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/appliance/internal/running"
	"github.com/berth/berth/appliance/internal/safeclock"
	"github.com/berth/berth/components/vault"
)

// Keys makes and keeps the SSH key of each contract. *trade.Contracts implements it.
type Keys interface {
	Prepare(context.Context, types.NamespacedName, api.ContractSecrets) (api.SSHKey, error)
	SSHKey(context.Context, *api.ComputeContract) (api.SSHKey, error)
}

// Options are what the SSH gateways of an appliance share.
type Options struct {
	// Objects reads without a cache.
	Objects client.Client
	Cache   client.Reader
	Vault   vault.Vault
	Keys    Keys
	Clock   *safeclock.Clock
	// Service returns a gateway's service, or nil if it is not open.
	Service func(types.NamespacedName) *service.Service
	// Dial returns a stream to the sshd of a contract's guest.
	Dial func(context.Context, *api.ComputeContract) (net.Conn, error)
	// Renting is locked by all who count a gateway's contracts and then create one.
	Renting sync.Locker
	Log     *slog.Logger
}

// Servers has the server of each SshGateway. Stopping one ends its connections and leaves its VMs, which the next
// server releases or adopts. Calls that change one server must not overlap.
type Servers struct {
	running.Set[types.NamespacedName, *server]
	Options Options
}

// Gateway returns the object that the server of g's gateway uses, or nil if that gateway is not open.
func (s *Servers) Gateway(g *api.SshGateway) *api.Gateway {
	if open := s.Options.Service(types.NamespacedName{Namespace: g.Namespace, Name: g.Spec.Gateway}); open != nil {
		return open.Gateway()
	}
	return nil
}

// Start gives g a server unless it has one, and gives that the current spec. The server does not listen yet.
func (s *Servers) Start(ctx context.Context, g *api.SshGateway) error {
	key := client.ObjectKeyFromObject(g)
	if found := s.Get(key); found == nil || found.rentals.owner != g.UID {
		s.Stop(key)
		hostKey, err := loadHostKey(ctx, s.Options.Vault, g)
		if err != nil {
			return err
		}
		s.Add(key, newServer(s.Options, g, hostKey))
	}
	s.Get(key).spec.Store(g.Spec.DeepCopy())
	return nil
}

// ReleaseIdle deletes the contracts of a started server that have expired or are idle, and counts the accounts of the rest.
func (s *Servers) ReleaseIdle(ctx context.Context, key types.NamespacedName) (api.QuotaUsage, error) {
	found := s.Get(key)
	accounts, err := found.rentals.sweep(ctx, found.idleTimeout())
	return api.QuotaUsage{Name: "accounts", Used: accounts, Limit: quota.ForStatus(found.maxAccounts())}, err
}

// Listen moves a started server to an address. Existing connections stay.
func (s *Servers) Listen(key types.NamespacedName, address string) (port int, hostKey string, err error) {
	found := s.Get(key)
	port, err = found.listen(address)
	return port, guestssh.Line(found.hostKey.PublicKey()), err
}

// StopListening closes a started server's port. Existing connections stay.
func (s *Servers) StopListening(key types.NamespacedName) { s.Get(key).stopListening() }

// Contracts lists the contracts that an SshGateway has made.
func (s *Servers) Contracts(ctx context.Context, g *api.SshGateway) ([]api.ComputeContract, error) {
	return contractsOf(ctx, s.Options.Objects, g.UID)
}

// Erase deletes an SshGateway's host key.
func (s *Servers) Erase(ctx context.Context, g *api.SshGateway) error {
	return s.Options.Vault.Delete(ctx, keyPath(g))
}

func keyPath(g *api.SshGateway) string { return fmt.Sprintf("ssh-gateways/%s/host-key", g.UID) }

// loadHostKey creates the key at the first call, and stores it in OpenSSH's own format.
func loadHostKey(ctx context.Context, secrets vault.Vault, g *api.SshGateway) (ssh.Signer, error) {
	text, err := secrets.Get(ctx, keyPath(g))
	if errors.Is(err, vault.ErrNotFound) {
		_, private, _ := ed25519.GenerateKey(nil)      // the default source never fails
		block, _ := ssh.MarshalPrivateKey(private, "") // it knows this kind
		text = pem.EncodeToMemory(block)
		err = secrets.Create(ctx, keyPath(g), text)
	}
	if err != nil {
		return nil, fmt.Errorf("load the host key: %w", err)
	}
	return ssh.ParsePrivateKey(text)
}
