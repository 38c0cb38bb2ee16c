//go:build linux

package pds

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"

	"github.com/bluesky-social/indigo/atproto/atdata"
	"github.com/bluesky-social/indigo/atproto/identity"
	"github.com/bluesky-social/indigo/atproto/syntax"

	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/components/localmarket/internal/repos"
)

// A verb is one of the three ways to write.
type verb int

const (
	create verb = iota
	put
	remove
)

type writeInput struct {
	Repo       syntax.AtIdentifier `json:"repo"`
	Collection syntax.NSID         `json:"collection"`
	Key        syntax.RecordKey    `json:"rkey"`
	Record     json.RawMessage     `json:"record"`
	// SwapRecord is raw because null and absent differ: null means that there must be no record.
	SwapRecord json.RawMessage `json:"swapRecord"`
	SwapCommit string          `json:"swapCommit"`
}

// change checks the input and says what to do.
func (in writeInput) change(how verb) (change repos.Change, err error) {
	change = repos.Change{Collection: in.Collection, Key: in.Key}
	if how == create && in.Key == "" {
		change.Key = syntax.RecordKey(syntax.NewTIDNow(rand.UintN(1024)))
	}
	if change.Collection == "" || change.Key == "" {
		return change, errors.New("collection and rkey are required")
	}
	if how == create || in.SwapRecord != nil {
		change.Swap = new("")
	}
	if how != create && in.SwapRecord != nil && json.Unmarshal(in.SwapRecord, change.Swap) != nil {
		return change, errors.New("swapRecord must be a CID or null")
	}
	if how == remove {
		return change, nil
	}
	// The record is kept as received, whatever its fields, because signatures cover them all.
	record, err := atdata.UnmarshalJSON(in.Record)
	if err != nil {
		return change, fmt.Errorf("record: %w", err)
	}
	if record["$type"] != in.Collection.String() {
		return change, fmt.Errorf("the record's $type must be %s", in.Collection)
	}
	if change.Value, err = atdata.MarshalCBOR(record); err != nil {
		return change, fmt.Errorf("record: %w", err)
	}
	// What could not be read again, being too large for one, must not be stored.
	if _, err := atdata.UnmarshalCBOR(change.Value); err != nil {
		return change, fmt.Errorf("record: %w", err)
	}
	return change, nil
}

func uri(did syntax.DID, collection syntax.NSID, key syntax.RecordKey) string {
	return fmt.Sprintf("at://%s/%s/%s", did, collection, key)
}

func (s *Server) write(how verb) method {
	return func(r *http.Request, account repos.Account) (any, error) {
		input, err := xrpc.Input[writeInput](r)
		if err != nil {
			return nil, err
		}
		if id := input.Repo.Normalize().String(); id != account.DID.String() && id != account.Handle.String() {
			return nil, xrpc.Forbidden("repo must be the session's own account")
		}
		change, err := input.change(how)
		if err != nil {
			return nil, xrpc.Invalid("%.300s", err)
		}
		var output struct {
			URI    string       `json:"uri,omitempty"`
			CID    string       `json:"cid,omitempty"`
			Commit repos.Commit `json:"commit"`
		}
		if how != remove {
			output.URI, output.CID = uri(account.DID, change.Collection, change.Key), change.CID()
		}
		output.Commit, err = s.Write(r.Context(), account, input.SwapCommit, change)
		return output, err
	}
}

// Write signs a change of an account's repo, as repos.Store.Write does.
func (s *Server) Write(ctx context.Context, account repos.Account, swapCommit string, change repos.Change) (repos.Commit, error) {
	key, err := s.key("signing", account.Handle)
	if err != nil {
		return repos.Commit{}, err
	}
	return s.Store.Write(ctx, account, key, swapCommit, change)
}

// of runs a public method for the account that the parameter repo names.
func (s *Server) of(answer method) func(*http.Request) (any, error) {
	return func(r *http.Request) (any, error) {
		id, err := xrpc.Param(r, "repo", syntax.ParseAtIdentifier)
		if err != nil {
			return nil, err
		}
		account, err := s.Store.Find(r.Context(), s.Name, id)
		if err != nil {
			return nil, err
		}
		return answer(r, account)
	}
}

type view struct {
	URI   string         `json:"uri"`
	CID   string         `json:"cid"`
	Value map[string]any `json:"value"`
}

func show(did syntax.DID, record repos.Record) (view, error) {
	value, err := atdata.UnmarshalCBOR(record.Value)
	return view{URI: uri(did, record.Collection, record.Key), CID: record.CID, Value: value}, err
}

func (s *Server) getRecord(r *http.Request, account repos.Account) (any, error) {
	collection, key, err := repos.Path(r)
	if err != nil {
		return nil, err
	}
	found, err := s.Store.Get(r.Context(), account.DID, collection, key)
	if err != nil {
		return nil, err
	}
	if wanted := r.URL.Query().Get("cid"); len(found) == 0 || wanted != "" && wanted != found[0].CID {
		return nil, xrpc.Refuse("RecordNotFound", "there is no such record at %s", uri(account.DID, collection, key))
	}
	return show(account.DID, found[0])
}

func (s *Server) listRecords(r *http.Request, account repos.Account) (any, error) {
	var after syntax.RecordKey
	var errCursor error
	if r.URL.Query().Get("cursor") != "" {
		after, errCursor = xrpc.Param(r, "cursor", syntax.ParseRecordKey)
	}
	collection, errCollection := xrpc.Param(r, "collection", syntax.ParseNSID)
	limit, errLimit := xrpc.Number(r, "limit", 50, 1, 100)
	if err := errors.Join(errCursor, errCollection, errLimit); err != nil {
		return nil, err
	}
	records, err := s.Store.List(r.Context(), account.DID, collection, after, r.URL.Query().Get("reverse") == "true", limit)
	if err != nil {
		return nil, err
	}
	page := struct {
		Records []view           `json:"records"`
		Cursor  syntax.RecordKey `json:"cursor,omitempty"`
	}{Records: make([]view, len(records))}
	for i, record := range records {
		if page.Records[i], err = show(account.DID, record); err != nil {
			return nil, err
		}
	}
	if int64(len(records)) == limit {
		page.Cursor = records[limit-1].Key
	}
	return page, nil
}

func (s *Server) describeRepo(r *http.Request, account repos.Account) (any, error) {
	document, errDocument := s.Directory.Document(r.Context(), account.DID)
	collections, errCollections := s.Store.Collections(r.Context(), account.DID)
	return struct {
		session
		Document        identity.DIDDocument `json:"didDoc"`
		Collections     []string             `json:"collections"`
		HandleIsCorrect bool                 `json:"handleIsCorrect"`
	}{describe(account), document, collections, true}, errors.Join(errDocument, errCollections)
}
