package atproto

import (
	"context"
	"net/http"
	"time"

	"github.com/bluesky-social/indigo/atproto/identity"
	"github.com/bluesky-social/indigo/atproto/syntax"
	"k8s.io/apimachinery/pkg/util/cache"
)

const identityTTL = 5 * time.Minute

// A directory remembers the DID documents that were found. indigo's own cache would also remember that a
// caller gave up, and starts goroutines that never end.
type directory struct {
	identity.Directory
	found *cache.LRUExpireCache
}

func (d directory) LookupDID(ctx context.Context, did syntax.DID) (*identity.Identity, error) {
	if found, ok := d.found.Get(did.String()); ok {
		return found.(*identity.Identity), nil
	}
	found, err := d.Directory.LookupDID(ctx, did)
	if err == nil {
		d.found.Add(did.String(), found, identityTTL)
	}
	return found, err
}

func (d directory) Lookup(ctx context.Context, id syntax.AtIdentifier) (*identity.Identity, error) {
	if did, err := id.AsDID(); err == nil {
		return d.LookupDID(ctx, did)
	}
	return d.Directory.Lookup(ctx, id)
}

func (d directory) Purge(_ context.Context, id syntax.AtIdentifier) error {
	d.found.Remove(id.String())
	return nil
}

// tombstones makes a deleted DID one that is not found. indigo takes its 410 for an outage.
type tombstones struct{ http.RoundTripper }

func (t tombstones) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := t.RoundTripper.RoundTrip(request)
	if err == nil && response.StatusCode == http.StatusGone {
		response.StatusCode = http.StatusNotFound
	}
	return response, err
}
