//go:build linux

package localmarket

import (
	"context"
	"fmt"

	"github.com/bluesky-social/indigo/atproto/atdata"
	"github.com/bluesky-social/indigo/atproto/syntax"

	"github.com/berth/berth/components/localmarket/internal/repos"
)

// maxKeys is how many keys of one collection are listed.
const maxKeys = 1000

// Write stores a record in an account's repo without a session. With nil fields it deletes the record, if there is one.
func (m *Market) Write(ctx context.Context, did, collection, key string, fields map[string]any) error {
	change := repos.Change{Collection: syntax.NSID(collection), Key: syntax.RecordKey(key)}
	account, err := m.store.Find(ctx, "", syntax.DID(did).AtIdentifier())
	if err == nil && fields != nil {
		fields["$type"] = collection
		change.Value, err = atdata.MarshalCBOR(fields)
	}
	if err == nil {
		_, err = m.pdses[account.PDS].Write(ctx, account, "", change)
	}
	if err != nil {
		return fmt.Errorf("write a %s of %s: %w", collection, did, err)
	}
	return nil
}

// Keys returns those of the first thousand records that an account has in a collection.
func (m *Market) Keys(ctx context.Context, did, collection string) (keys []string, err error) {
	records, err := m.store.List(ctx, syntax.DID(did), syntax.NSID(collection), "", true, maxKeys)
	for _, record := range records {
		keys = append(keys, record.Key.String())
	}
	return keys, err
}
