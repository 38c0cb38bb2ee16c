//go:build linux

package trade

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"

	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/atproto"
)

// StoreBundle stores what the guest of a contract that is yet to be made will fetch.
func (m *Market) StoreBundle(ctx context.Context, contract types.NamespacedName, files []api.SecretFile) error {
	bundle, _ := json.Marshal(files) // nothing in it can fail
	err := m.dropSecrets(ctx, contract)
	if err == nil {
		err = m.Vault.Create(ctx, bundlePath(contract), bundle)
	}
	if err != nil {
		return fmt.Errorf("store the guest's bundle: %w", err)
	}
	return nil
}

// VerifyGuest returns nil if a workload token is that of a contract's guest. A wrong token gives workload.ErrToken.
func (m *Market) VerifyGuest(ctx context.Context, c *api.ComputeContract, token, audience string) error {
	in := m.instance(appKey{requesterOf(c), api.KindRequester})
	if in == nil {
		return errors.New("the contract's requester is not running")
	}
	return in.requester.VerifyGuest(ctx, c, token, audience)
}

// Online reports whether the PDS of a contract's requester answers now.
func (m *Market) Online(ctx context.Context, c *api.ComputeContract) bool {
	in := m.instance(appKey{requesterOf(c), api.KindRequester})
	if in == nil {
		return false
	}
	_, err := in.Read(ctx, atproto.URI(c.Status.Contract.Accept.URI), nil)
	return atproto.Settled(err)
}

// withDownloads adds the nodes' programs to a requester's origin, where a guest finds them before it has a link.
func (m *Market) withDownloads(requester http.Handler) http.Handler {
	if m.Downloads == nil {
		return requester
	}
	mux := http.NewServeMux()
	mux.Handle("/", requester)
	mux.Handle("/downloads/", m.Downloads)
	return mux
}
