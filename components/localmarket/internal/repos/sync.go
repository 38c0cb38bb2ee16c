//go:build linux

package repos

import (
	"context"
	"net/http"

	"github.com/bluesky-social/indigo/atproto/syntax"

	"github.com/berth/berth/components/atproto/xrpc"
)

// Mount adds the methods of com.atproto.sync for one PDS's repositories. With an empty pds they cover all,
// which makes a relay. Subscriptions end with serving.
func (s *Store) Mount(serving context.Context, mux xrpc.Mux, pds string) {
	ofRepo := func(method string, answer func(*http.Request, Account) (any, error)) {
		mux.Query("sync."+method, func(r *http.Request) (any, error) {
			did, err := xrpc.Param(r, "did", syntax.ParseDID)
			if err != nil {
				return nil, err
			}
			account, err := s.Find(r.Context(), pds, did.AtIdentifier())
			if err != nil {
				return nil, err
			}
			return answer(r, account)
		})
	}
	ofRepo("getRepoStatus", func(_ *http.Request, account Account) (any, error) { return account, nil })
	ofRepo("getLatestCommit", func(_ *http.Request, account Account) (any, error) { return Commit{account.Head, account.Rev}, nil })
	ofRepo("getRepo", func(r *http.Request, account Account) (any, error) { return s.export(r.Context(), account.DID) })
	ofRepo("getRecord", func(r *http.Request, account Account) (any, error) {
		collection, key, err := Path(r)
		if err != nil {
			return nil, err
		}
		return s.prove(r.Context(), account.DID, collection, key)
	})
	mux.Query("sync.listRepos", func(r *http.Request) (any, error) { return s.page(r, pds, "") })
	mux.Query("sync.listReposByCollection", func(r *http.Request) (any, error) {
		collection, err := xrpc.Param(r, "collection", syntax.ParseNSID)
		if err != nil {
			return nil, err
		}
		return s.page(r, pds, collection)
	})
	mux.HandleFunc("GET /xrpc/com.atproto.sync.subscribeRepos", func(w http.ResponseWriter, r *http.Request) {
		if err := s.subscribe(serving, w, r, pds); err != nil {
			mux.Fail(w, r, err)
		}
	})
	mux.Route("GET /xrpc/_health", func(r *http.Request) (any, error) { return struct{}{}, s.db.Ping(r.Context()) })
}

// Path reads the parameters that name a record within a repository.
func Path(r *http.Request) (syntax.NSID, syntax.RecordKey, error) {
	collection, err := xrpc.Param(r, "collection", syntax.ParseNSID)
	if err != nil {
		return "", "", err
	}
	key, err := xrpc.Param(r, "rkey", syntax.ParseRecordKey)
	return collection, key, err
}

func (s *Store) page(r *http.Request, pds string, collection syntax.NSID) (any, error) {
	var page struct {
		Repos  []Account  `json:"repos"`
		Cursor syntax.DID `json:"cursor,omitempty"`
	}
	limit, err := xrpc.Number(r, "limit", 500, 1, 2000)
	if err == nil && r.URL.Query().Get("cursor") != "" {
		page.Cursor, err = xrpc.Param(r, "cursor", syntax.ParseDID)
	}
	if err != nil {
		return nil, err
	}
	page.Repos, err = s.accounts(r.Context(), pds, collection, page.Cursor.String(), limit)
	if page.Cursor = ""; int64(len(page.Repos)) == limit {
		page.Cursor = page.Repos[limit-1].DID
	}
	return page, err
}
