//go:build linux

package records

import (
	"context"
	"errors"
	"fmt"
	"time"
)

const nodesSchema = `
	ALTER TABLE instances ADD nodes_made integer NOT NULL DEFAULT 0;
	CREATE TABLE nodes (
		instance text REFERENCES instances ON DELETE CASCADE, name text, pod_range integer NOT NULL,
		link_key bytea UNIQUE, token_sum bytea UNIQUE,
		requester_namespace text NOT NULL, requester text NOT NULL, contract text NOT NULL, receipt text NOT NULL, expires_at timestamptz,
		PRIMARY KEY (instance, name), UNIQUE (instance, pod_range))`

const nodeColumns = `instance, name, pod_range, link_key, token_sum, requester_namespace, requester, contract, receipt, expires_at`

// Node is a machine's right to be in a cluster. It outlives the loss of its claim, which can be made again from it.
type Node struct {
	Instance, Name string
	// PodRange is the index of its part of the cluster's pod range.
	PodRange int
	// LinkKey is set once the machine has joined, and never changes.
	LinkKey []byte
	// TokenSum is the sha256 of the join token of someone's own machine.
	TokenSum []byte
	// These say how a rented machine is held.
	RequesterNamespace, Requester, Contract, Receipt string
	// ExpiresAt is the end of the contract, or of a token that is not used yet.
	ExpiresAt *time.Time
}

// ErrNoNode reports a key or a token that no node has.
var ErrNoNode = errors.New("no such node")

// NextNode returns a number that no node of the instance has had, so that a volume never passes to a namesake.
func (r *Records) NextNode(ctx context.Context, instance string) (number int, err error) {
	if err := r.db.QueryRow(ctx, `UPDATE instances SET nodes_made = nodes_made + 1 WHERE id = $1 RETURNING nodes_made`, instance).Scan(&number); err != nil {
		return 0, fmt.Errorf("choose the node's number: %w", err)
	}
	return number, nil
}

// Nodes lists an instance's nodes.
func (r *Records) Nodes(ctx context.Context, instance string) ([]Node, error) {
	return queryAll[Node](ctx, r, "read the nodes' records", `SELECT `+nodeColumns+` FROM nodes WHERE instance = $1 ORDER BY name`, instance)
}

// NodeWithKey returns the node that joined with a link key.
func (r *Records) NodeWithKey(ctx context.Context, key []byte) (Node, error) {
	return r.node(ctx, `link_key = $1`, key)
}

// NodeWithToken returns the node whose join token has a sha256.
func (r *Records) NodeWithToken(ctx context.Context, sum []byte) (Node, error) {
	return r.node(ctx, `token_sum = $1`, sum)
}

// Node returns one of an instance's nodes.
func (r *Records) Node(ctx context.Context, instance, name string) (Node, error) {
	return r.node(ctx, `instance = $1 AND name = $2`, instance, name)
}

func (r *Records) node(ctx context.Context, where string, args ...any) (Node, error) {
	return queryOne[Node](ctx, r, "read the node's record", ErrNoNode, `SELECT `+nodeColumns+` FROM nodes WHERE `+where, args...)
}

// PutNode adds a node, or updates how it is held.
func (r *Records) PutNode(ctx context.Context, n Node) error {
	return r.exec(ctx, "record the node", `INSERT INTO nodes (`+nodeColumns+`) VALUES ($1, $2, $3, NULL, $4, $5, $6, $7, $8, $9)
		ON CONFLICT (instance, name) DO UPDATE SET requester_namespace = $5, requester = $6, contract = $7, receipt = $8, expires_at = $9`,
		n.Instance, n.Name, n.PodRange, n.TokenSum, n.RequesterNamespace, n.Requester, n.Contract, n.Receipt, n.ExpiresAt)
}

// BindNode gives a node to the holder of a link key. It reports false if another has it, or if the key is another node's.
func (r *Records) BindNode(ctx context.Context, n Node, key []byte) (bool, error) {
	result, err := r.db.Exec(ctx, `UPDATE nodes SET link_key = $3 WHERE instance = $1 AND name = $2
		AND (link_key = $3 OR link_key IS NULL AND NOT EXISTS (SELECT FROM nodes WHERE link_key = $3))`, n.Instance, n.Name, key)
	if err != nil {
		return false, fmt.Errorf("record the node's link key: %w", err)
	}
	return result.RowsAffected() == 1, nil
}

// MoveNodes gives another instance the nodes that have joined, and the join tokens that are not used yet.
func (r *Records) MoveNodes(ctx context.Context, from, to string) error {
	return r.exec(ctx, "move the nodes' records to the restored cluster",
		`UPDATE nodes SET instance = $2 WHERE instance = $1 AND (link_key IS NOT NULL OR token_sum IS NOT NULL)`, from, to)
}

// DropNode ends a node's right.
func (r *Records) DropNode(ctx context.Context, instance, name string) error {
	return r.exec(ctx, "delete the node's record", `DELETE FROM nodes WHERE instance = $1 AND name = $2`, instance, name)
}
