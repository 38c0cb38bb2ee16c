//go:build linux

package repos

import (
	"bytes"
	"context"
	"fmt"
	"time"

	"github.com/bluesky-social/indigo/api/atproto"
	"github.com/bluesky-social/indigo/atproto/atcrypto"
	"github.com/bluesky-social/indigo/atproto/repo"
	"github.com/bluesky-social/indigo/atproto/repo/mst"
	"github.com/bluesky-social/indigo/atproto/syntax"
	"github.com/bluesky-social/indigo/cmd/relay/stream"
	lexutil "github.com/bluesky-social/indigo/lex/util"
	"github.com/ipfs/go-cid"
	"github.com/jackc/pgx/v5"

	"github.com/berth/berth/components/atproto/xrpc"
)

// writeTimeout bounds a transaction, which does not end with its caller: what is in memory depends on its outcome.
const writeTimeout = 30 * time.Second

// Change sets or removes one record.
type Change struct {
	Collection syntax.NSID
	Key        syntax.RecordKey
	// Value is DAG-CBOR. Nil removes the record.
	Value []byte
	// Swap, if not nil, is the CID that the record must have now. An empty one means that there must be no record.
	Swap *string
}

// CID returns the identifier of the change's value.
func (c Change) CID() string { return sum(c.Value).String() }

// Commit names a repository's state.
type Commit struct {
	CID string `json:"cid"`
	Rev string `json:"rev"`
}

func (h *head) name() Commit { return Commit{CID: sum(h.block).String(), Rev: h.commit.Rev} }

// sign makes a new commit for the tree, and adds the nodes that prove the changes to an archive.
func (h *head) sign(ctx context.Context, key atcrypto.PrivateKey, diff *archive) error {
	root, err := h.tree.WriteDiffBlocks(ctx, diff)
	if err != nil {
		return fmt.Errorf("encode the tree: %w", err)
	}
	clock := syntax.ClockFromTID(syntax.TID(h.commit.Rev))
	h.commit = repo.Commit{DID: h.commit.DID, Version: repo.ATPROTO_REPO_VERSION, Data: *root, Rev: clock.Next().String()}
	if err := h.commit.Sign(key); err != nil {
		return fmt.Errorf("sign the commit: %w", err)
	}
	var block bytes.Buffer
	err = h.commit.MarshalCBOR(&block)
	h.block = block.Bytes()
	return err
}

// Create makes an empty repository, and announces its account.
func (s *Store) Create(ctx context.Context, account Account, key atcrypto.PrivateKey) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	did, now := account.DID.String(), syntax.DatetimeNow().String()
	h := &head{tree: new(mst.NewEmptyTree()), commit: repo.Commit{DID: did, Rev: syntax.NewTIDNow(0).String()}}
	if err := h.sign(ctx, key, new(archive)); err != nil {
		return err
	}
	var batch pgx.Batch
	batch.Queue(`INSERT INTO repos VALUES ($1, $2, $3, $4, $5, $6)`, did, account.Handle, account.PDS, h.block, h.name().CID, h.commit.Rev)
	return s.save(ctx, account.PDS, &batch, func(seq int64) []stream.XRPCStreamEvent {
		return []stream.XRPCStreamEvent{
			identityEvent(seq, account),
			{RepoAccount: &atproto.SyncSubscribeRepos_Account{Seq: seq + 1, Did: did, Time: now, Active: true}},
			{RepoSync: &atproto.SyncSubscribeRepos_Sync{Seq: seq + 2, Did: did, Time: now, Rev: h.commit.Rev, Blocks: []byte(new(archive).file(h.block))}},
		}
	})
}

// AnnounceIdentity tells the firehose that an account's DID document has changed.
func (s *Store) AnnounceIdentity(ctx context.Context, account Account) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.save(ctx, account.PDS, new(pgx.Batch), func(seq int64) []stream.XRPCStreamEvent {
		return []stream.XRPCStreamEvent{identityEvent(seq, account)}
	})
}

func identityEvent(seq int64, account Account) stream.XRPCStreamEvent {
	return stream.XRPCStreamEvent{RepoIdentity: &atproto.SyncSubscribeRepos_Identity{
		Seq: seq, Did: account.DID.String(), Time: syntax.DatetimeNow().String(), Handle: new(account.Handle.String()),
	}}
}

// Write makes a change in a commit of its own. One that changes nothing makes no commit.
// swapCommit, unless empty, is the CID that the newest commit must have.
func (s *Store) Write(ctx context.Context, account Account, key atcrypto.PrivateKey, swapCommit string, change Change) (Commit, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	h, err := s.load(ctx, account.DID)
	if err != nil {
		return Commit{}, err
	}
	path := Record{Collection: change.Collection, Key: change.Key}.path()
	old, err := h.tree.Get([]byte(path))
	if err != nil {
		return Commit{}, fmt.Errorf("look up %s: %w", path, err)
	}
	var value *cid.Cid
	if change.Value != nil {
		value = new(sum(change.Value))
	}
	switch {
	case swapCommit != "" && swapCommit != h.name().CID:
		return Commit{}, xrpc.Refuse("InvalidSwap", "the newest commit is %s", h.name().CID)
	case change.Swap != nil && *change.Swap != text(old):
		return Commit{}, xrpc.Refuse("InvalidSwap", "the record's CID is %q", text(old))
	case text(old) == text(value):
		return h.name(), nil
	}

	// Until the commit is stored the tree is ahead of the database, and after a failure it is read again.
	delete(s.heads, account.DID)
	if _, err := repo.ApplyOp(h.tree, path, value); err != nil {
		return Commit{}, fmt.Errorf("change %s: %w", path, err)
	}
	var diff archive
	var batch pgx.Batch
	op := &atproto.SyncSubscribeRepos_RepoOp{Action: "delete", Path: path, Cid: (*lexutil.LexLink)(value), Prev: (*lexutil.LexLink)(old)}
	batch.Queue(`DELETE FROM records WHERE did = $1 AND collection = $2 AND rkey = $3`, account.DID, change.Collection, change.Key)
	if value != nil {
		if op.Action = "update"; old == nil {
			op.Action = "create"
		}
		diff.add(change.Value)
		batch.Queue(`INSERT INTO records VALUES ($1, $2, $3, $4, $5)`, account.DID, change.Collection, change.Key, value.String(), change.Value)
	}
	before := h.commit
	if err := h.sign(ctx, key, &diff); err != nil {
		return Commit{}, err
	}
	batch.Queue(`UPDATE repos SET commit = $2, head = $3, rev = $4 WHERE did = $1`, account.DID, h.block, h.name().CID, h.commit.Rev)
	err = s.save(ctx, account.PDS, &batch, func(seq int64) []stream.XRPCStreamEvent {
		return []stream.XRPCStreamEvent{{RepoCommit: &atproto.SyncSubscribeRepos_Commit{
			Seq: seq, Repo: h.commit.DID, Time: syntax.DatetimeNow().String(), Ops: []*atproto.SyncSubscribeRepos_RepoOp{op},
			Commit: lexutil.LexLink(sum(h.block)), Rev: h.commit.Rev, Since: &before.Rev, PrevData: (*lexutil.LexLink)(&before.Data),
			Blocks: []byte(diff.file(h.block)),
		}}}
	})
	if err != nil {
		return Commit{}, err
	}
	s.heads[account.DID] = h
	return h.name(), nil
}

func text(id *cid.Cid) string {
	if id == nil {
		return ""
	}
	return id.String()
}

// save runs a batch as one transaction, together with the events that it causes. They are numbered from seq on.
func (s *Store) save(ctx context.Context, pds string, batch *pgx.Batch, events func(seq int64) []stream.XRPCStreamEvent) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), writeTimeout)
	defer cancel()
	_, last, err := s.window(ctx)
	if err != nil {
		return err
	}
	for _, event := range events(last + 1) {
		if err := event.Preserialize(); err != nil {
			return fmt.Errorf("encode an event: %w", err)
		}
		last++
		batch.Queue(`INSERT INTO events (seq, pds, frame) VALUES ($1, $2, $3)`, last, pds, event.Preserialized)
	}
	// Each write takes a few old events away, so the table shrinks faster than it grows and needs no timer.
	batch.Queue(`DELETE FROM events WHERE seq < (SELECT min(seq) + 8 FROM events) AND at < now() - $1::interval`, retention)
	defer s.announce()
	if err := s.db.SendBatch(ctx, batch).Close(); err != nil {
		return fmt.Errorf("store a commit: %w", err)
	}
	return nil
}
