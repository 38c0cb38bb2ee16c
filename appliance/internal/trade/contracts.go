//go:build linux

package trade

import (
	"context"
	"crypto/ed25519"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"time"

	"golang.org/x/crypto/ssh"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/guestssh"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/appliance/internal/trade/requester"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/vault"
)

// Contracts reaches the parts of a contract that are not in its object: its secrets, and its running requester.
type Contracts struct {
	// Objects reads without a cache.
	Objects  client.Reader
	Registry *Registry
	Ledgers  app.Ledgers
	Vault    vault.Vault
}

func bundlePath(contract types.NamespacedName) string {
	return "contracts/" + contract.String() + "/bundle"
}

func sshKeyPath(contract types.NamespacedName) string {
	return "contracts/" + contract.String() + "/ssh-key"
}

// Prepare stores the secrets of a contract that is about to be created, with a new SSH key whose public half it returns.
func (s *Contracts) Prepare(ctx context.Context, contract types.NamespacedName, secrets api.ContractSecrets) (api.SSHKey, error) {
	if err := errors.Join(api.CheckContractName(contract.Name), api.CheckName(contract.Namespace), secrets.Check()); err != nil {
		return api.SSHKey{}, apierrors.NewBadRequest(err.Error())
	}
	if err := s.Objects.Get(ctx, contract, new(api.ComputeContract)); err == nil {
		return api.SSHKey{}, apierrors.NewBadRequest(fmt.Sprintf("there is a VM %s already: choose another name, or run `berth vm release %[1]s --wait`", contract.Name))
	} else if !apierrors.IsNotFound(err) {
		return api.SSHKey{}, err
	}
	public, private, _ := ed25519.GenerateKey(nil) // the default source never fails
	block, errPrivate := ssh.MarshalPrivateKey(private, "")
	authorized, errPublic := ssh.NewPublicKey(public)
	bundle, errBundle := json.Marshal(secrets.Files)
	err := errors.Join(errPrivate, errPublic, errBundle, s.deleteSecrets(ctx, contract))
	if err == nil {
		err = s.Vault.Create(ctx, sshKeyPath(contract), pem.EncodeToMemory(block))
	}
	if err == nil && len(secrets.Files) > 0 {
		err = s.Vault.Create(ctx, bundlePath(contract), bundle)
	}
	if err != nil {
		return api.SSHKey{}, fmt.Errorf("store the contract's secrets: %w", err)
	}
	return api.SSHKey{Public: guestssh.Line(authorized)}, nil
}

// StoreBundle stores the files that the guest will fetch, for a contract that is about to be created.
func (s *Contracts) StoreBundle(ctx context.Context, contract types.NamespacedName, files []api.SecretFile) error {
	bundle, _ := json.Marshal(files) // nothing in it can fail
	err := s.deleteSecrets(ctx, contract)
	if err == nil {
		err = s.Vault.Create(ctx, bundlePath(contract), bundle)
	}
	if err != nil {
		return fmt.Errorf("store the guest's bundle: %w", err)
	}
	return nil
}

// SSHKey returns the private half of the key that Prepare made.
func (s *Contracts) SSHKey(ctx context.Context, c *api.ComputeContract) (api.SSHKey, error) {
	private, err := s.Vault.Get(ctx, sshKeyPath(client.ObjectKeyFromObject(c)))
	if errors.Is(err, vault.ErrNotFound) {
		err = apierrors.NewBadRequest(fmt.Sprintf("Berth keeps no SSH key for %s: name your own with --identity", c.Name))
	}
	return api.SSHKey{Private: string(private)}, err
}

func (s *Contracts) deleteSecrets(ctx context.Context, contract types.NamespacedName) error {
	return errors.Join(s.Vault.Delete(ctx, bundlePath(contract)), s.Vault.Delete(ctx, sshKeyPath(contract)))
}

// Erase deletes a finished contract's secrets, and its events in the ledger of the requester that has a UID.
func (s *Contracts) Erase(ctx context.Context, c *api.ComputeContract, requesterUID types.UID) error {
	if err := s.deleteSecrets(ctx, client.ObjectKeyFromObject(c)); err != nil {
		return fmt.Errorf("delete the contract's secrets: %w", err)
	}
	return requester.Forget(ctx, s.Ledgers.Of(string(requesterUID)), c)
}

// Advance has a contract's requester take the steps that are possible now. It may return app.ErrNoRequester.
func (s *Contracts) Advance(ctx context.Context, c *api.ComputeContract, save func(context.Context) error) (time.Duration, error) {
	in := s.Registry.Get(requesterKey(c.Namespace, c.Spec.Requester))
	if in == nil {
		return 0, app.ErrNoRequester
	}
	return app.Do(ctx, in.App, func(ctx context.Context) (time.Duration, error) { return in.requester.Advance(ctx, c, save) })
}

// VerifyGuest returns nil if a workload token is that of a contract's guest. A wrong token gives workload.ErrToken.
func (s *Contracts) VerifyGuest(ctx context.Context, c *api.ComputeContract, token, audience string) error {
	in := s.Registry.Get(requesterKey(c.Namespace, c.Spec.Requester))
	if in == nil {
		return app.ErrNoRequester
	}
	return in.requester.VerifyGuest(ctx, c, token, audience)
}

// Online reports whether the PDS of a contract's requester answers now.
func (s *Contracts) Online(ctx context.Context, c *api.ComputeContract) bool {
	in := s.Registry.Get(requesterKey(c.Namespace, c.Spec.Requester))
	if in == nil {
		return false
	}
	_, err := in.Read(ctx, atproto.URI(c.Status.Contract.Accept.URI), nil)
	return atproto.Settled(err)
}
