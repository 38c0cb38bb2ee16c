//go:build linux

package repos

import (
	"bytes"
	"context"
	"fmt"

	"github.com/bluesky-social/indigo/atproto/repo"
	"github.com/bluesky-social/indigo/atproto/repo/mst"
	"github.com/bluesky-social/indigo/atproto/syntax"
	blocks "github.com/ipfs/go-block-format"
	"github.com/ipfs/go-cid"
	blockstore "github.com/ipfs/go-ipfs-blockstore"
	"github.com/ipld/go-car"
	carutil "github.com/ipld/go-car/util"
	"github.com/jackc/pgx/v5"
	"github.com/multiformats/go-multihash"

	"github.com/berth/berth/components/atproto/xrpc"
)

// A head is a repository's tree with the commit that signs it.
type head struct {
	tree   *mst.Tree
	commit repo.Commit
	// block is the commit as it was signed.
	block []byte
}

func sum(block []byte) cid.Cid {
	id, _ := cid.V1Builder{Codec: cid.DagCBOR, MhType: multihash.SHA2_256}.Sum(block) // it fails only for an unknown hash
	return id
}

// load needs s.mu.
func (s *Store) load(ctx context.Context, did syntax.DID) (*head, error) {
	if h := s.heads[did]; h != nil {
		return h, nil
	}
	h := &head{tree: new(mst.NewEmptyTree())}
	if err := s.db.QueryRow(ctx, `SELECT commit FROM repos WHERE did = $1`, did).Scan(&h.block); err != nil {
		return nil, fmt.Errorf("read the commit of %s: %w", did, err)
	}
	if err := h.commit.UnmarshalCBOR(bytes.NewReader(h.block)); err != nil {
		return nil, fmt.Errorf("decode the commit of %s: %w", did, err)
	}
	var path, value string
	rows, _ := s.db.Query(ctx, `SELECT collection || '/' || rkey, cid FROM records WHERE did = $1`, did)
	_, err := pgx.ForEachRow(rows, []any{&path, &value}, func() error {
		id, err := cid.Decode(value)
		if err == nil {
			_, err = h.tree.Insert([]byte(path), id)
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("build the tree of %s: %w", did, err)
	}
	// Unlike RootCID, this leaves no node marked as changed, so the next commit carries only its own.
	if root, err := h.tree.WriteDiffBlocks(ctx, nil); err != nil || *root != h.commit.Data {
		return nil, fmt.Errorf("the records of %s are not those that its commit signs: restore the database", did)
	}
	s.heads[did] = h
	return h, nil
}

// An archive collects the blocks of a CAR file.
type archive struct {
	// The tree wants a whole block store, and calls only Put.
	blockstore.Blockstore
	body bytes.Buffer
}

func (a *archive) Put(_ context.Context, block blocks.Block) error {
	a.add(block.RawData())
	return nil
}

func (a *archive) add(block []byte) {
	_ = carutil.LdWrite(&a.body, sum(block).Bytes(), block) // a buffer takes everything
}

// addNodes adds a node, and below it those children that follow chooses.
func (a *archive) addNodes(node *mst.Node, follow func(entries []mst.NodeEntry, child int) bool) error {
	data := node.NodeData()
	block, _, err := data.Bytes()
	if err != nil {
		return fmt.Errorf("encode a node of the tree: %w", err)
	}
	a.add(block)
	for i, entry := range node.Entries {
		if entry.Child != nil && follow(node.Entries, i) {
			if err := a.addNodes(entry.Child, follow); err != nil {
				return err
			}
		}
	}
	return nil
}

// file returns the archive with a commit as its root and first block.
func (a *archive) file(commit []byte) xrpc.CAR {
	var file bytes.Buffer
	_ = car.WriteHeader(&car.CarHeader{Roots: []cid.Cid{sum(commit)}, Version: 1}, &file)
	_ = carutil.LdWrite(&file, sum(commit).Bytes(), commit)
	return append(file.Bytes(), a.body.Bytes()...)
}

// export returns the whole of a repository.
func (s *Store) export(ctx context.Context, did syntax.DID) (xrpc.CAR, error) {
	return s.archive(ctx, did, func([]mst.NodeEntry, int) bool { return true }, func() ([]Record, error) { return s.records(ctx, "", did) })
}

// prove returns the commit, the nodes on the way to a key, and the record if there is one.
func (s *Store) prove(ctx context.Context, did syntax.DID, collection syntax.NSID, key syntax.RecordKey) (xrpc.CAR, error) {
	path := Record{Collection: collection, Key: key}.path()
	// A child holds the keys between the two values beside it.
	return s.archive(ctx, did, func(entries []mst.NodeEntry, child int) bool {
		return (child == 0 || string(entries[child-1].Key) < path) && (child == len(entries)-1 || path < string(entries[child+1].Key))
	}, func() ([]Record, error) { return s.Get(ctx, did, collection, key) })
}

func (s *Store) archive(ctx context.Context, did syntax.DID, follow func([]mst.NodeEntry, int) bool, read func() ([]Record, error)) (xrpc.CAR, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	h, err := s.load(ctx, did)
	if err != nil {
		return nil, err
	}
	records, err := read()
	if err != nil {
		return nil, err
	}
	var a archive
	if err := a.addNodes(h.tree.Root, follow); err != nil {
		return nil, err
	}
	for _, record := range records {
		a.add(record.Value)
	}
	return a.file(h.block), nil
}
