//go:build linux

package accounts

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"slices"
	"strings"

	"golang.org/x/crypto/ssh"

	"github.com/berth/berth/appliance/internal/guestssh"
	"github.com/berth/berth/appliance/internal/tenant"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/trust"
	"github.com/berth/berth/components/atproto/xrpc"
)

const (
	// SSHService marks a key binding whose key may log in as the account.
	SSHService = "requester_associate"
	// SSHKeyPrefix starts the record key of each such binding that Berth writes.
	SSHKeyPrefix = "ssh-"
	// maxBindings is how many of a repo's newest key bindings are looked at.
	maxBindings   = 500
	maxKeysAtOnce = 16
)

// describeKey leaves out the key's comment, which often names a person or a machine.
func describeKey(id string, key ssh.PublicKey) tenant.SSHKey {
	return tenant.SSHKey{ID: id, Key: guestssh.Line(key), Fingerprint: ssh.FingerprintSHA256(key)}
}

// SSHKeys returns the keys that an account's repo claims now.
func (a *Accounts) SSHKeys(ctx context.Context, did string) (tenant.SSHKeys, error) {
	keys := tenant.SSHKeys{Items: []tenant.SSHKey{}}
	found, err := a.Network.List(ctx, did, atproto.KeyBindingNSID, maxBindings)
	for _, record := range found {
		var binding atproto.KeyBinding
		if record.Value.Decode(&binding) != nil || binding.Service != SSHService || binding.Challenge != did {
			continue
		}
		if key, _, _, _, err := ssh.ParseAuthorizedKey([]byte(binding.KeyID)); err == nil {
			keys.Items = append(keys.Items, describeKey(record.URI.Key(), key))
		}
	}
	return keys, err
}

// ParseSSHKey reads a line of authorized_keys. The result's ID is the record key under which Berth claims it.
func ParseSSHKey(line string) (tenant.SSHKey, error) {
	key, _, _, _, err := ssh.ParseAuthorizedKey([]byte(strings.TrimPrefix(line, "\ufeff")))
	if err != nil {
		return tenant.SSHKey{}, xrpc.Invalid("this is not a public SSH key: paste the contents of a .pub file")
	}
	sum := sha256.Sum256(key.Marshal())
	return describeKey(SSHKeyPrefix+hex.EncodeToString(sum[:12]), key), nil
}

// parseSSHKeys reads the lines of an authorized_keys file, and refuses all if one is no key.
func parseSSHKeys(text string) (keys []tenant.SSHKey, err error) {
	for i, line := range strings.Split(strings.TrimPrefix(text, "\ufeff"), "\n") {
		if line = strings.TrimSpace(line); line == "" || strings.HasPrefix(line, "#") {
			continue
		}
		key, err := ParseSSHKey(line)
		if err != nil {
			return nil, xrpc.Invalid("line %d: %v", i+1, err)
		}
		keys = append(keys, key)
	}
	if len(keys) == 0 || len(keys) > maxKeysAtOnce {
		return nil, xrpc.Invalid("give from 1 to %d public SSH keys, one on each line", maxKeysAtOnce)
	}
	return keys, nil
}

// AddSSHKeys makes an account's repo claim the key on each line of a text, and returns the first.
func (a *Accounts) AddSSHKeys(ctx context.Context, did, text string) (tenant.SSHKey, error) {
	keys, err := parseSSHKeys(text)
	if err != nil {
		return tenant.SSHKey{}, err
	}
	repo, err := a.repo(ctx, did, startPatience)
	if err != nil {
		return tenant.SSHKey{}, err
	}
	for _, key := range keys {
		binding := atproto.KeyBinding{KeyID: key.Key, Challenge: did, Service: SSHService, CreatedAt: atproto.Now()}
		if _, err := repo.Put(ctx, atproto.KeyBindingNSID, key.ID, binding); err != nil {
			return tenant.SSHKey{}, err
		}
	}
	return keys[0], nil
}

// RemoveSSHKey deletes the record that claims a key, and no other binding.
func (a *Accounts) RemoveSSHKey(ctx context.Context, did, id string) error {
	keys, err := a.SSHKeys(ctx, did)
	if err != nil || !slices.ContainsFunc(keys.Items, func(key tenant.SSHKey) bool { return key.ID == id }) {
		return err
	}
	repo, err := a.repo(ctx, did, startPatience)
	if err != nil {
		return err
	}
	return repo.Delete(ctx, atproto.KeyBindingNSID, id)
}

// Bidders returns the gateway's, each with whether an account vouches for it.
func (a *Accounts) Bidders(ctx context.Context, did string) (tenant.Bidders, error) {
	bidders := tenant.Bidders{Items: []tenant.Bidder{}}
	vouched, err := trust.Vouched(ctx, a.Network, did)
	for _, bidder := range a.Gateway().Spec.BidderDIDs {
		bidders.Items = append(bidders.Items, tenant.Bidder{DID: bidder, Vouched: slices.Contains(vouched, bidder)})
	}
	return bidders, err
}

// SetVouch writes or deletes an account's vouch for one of the gateway's bidders.
func (a *Accounts) SetVouch(ctx context.Context, did string, bidder tenant.Bidder) error {
	if !slices.Contains(a.Gateway().Spec.BidderDIDs, bidder.DID) {
		return xrpc.Invalid("%.160q is not one of this gateway's bidders", bidder.DID)
	}
	repo, err := a.repo(ctx, did, startPatience)
	if err != nil {
		return err
	}
	if bidder.Vouched {
		return trust.Vouch(ctx, repo, bidder.DID)
	}
	return repo.Delete(ctx, trust.VouchNSID, bidder.DID)
}
