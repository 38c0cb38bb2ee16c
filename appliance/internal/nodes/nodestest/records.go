//go:build linux

package nodestest

import (
	"bytes"
	"context"
	"slices"

	"github.com/berth/berth/appliance/internal/controller/controllertest"
	"github.com/berth/berth/appliance/internal/records"
)

// Records keeps nodes' records in memory, by the rules of their table. It is not safe for concurrent use.
type Records struct {
	// Steps counts each write, and may be nil.
	Steps *controllertest.Steps
	// Revoked is an account that is denied.
	Revoked string

	all  []records.Node
	made int
}

func (r *Records) find(match func(records.Node) bool) (records.Node, error) {
	if at := slices.IndexFunc(r.all, match); at >= 0 {
		return r.all[at], nil
	}
	return records.Node{}, records.ErrNoNode
}

func (r *Records) write(change func()) error {
	return r.Steps.Do(func() error {
		change()
		return nil
	})
}

func named(instance, name string) func(records.Node) bool {
	return func(n records.Node) bool { return n.Instance == instance && n.Name == name }
}

// Nodes lists an instance's nodes.
func (r *Records) Nodes(_ context.Context, instance string) ([]records.Node, error) {
	return slices.DeleteFunc(slices.Clone(r.all), func(n records.Node) bool { return n.Instance != instance }), nil
}

// Node returns a node by its name.
func (r *Records) Node(_ context.Context, instance, name string) (records.Node, error) {
	return r.find(named(instance, name))
}

// NodeWithKey returns a node by its link key.
func (r *Records) NodeWithKey(_ context.Context, key []byte) (records.Node, error) {
	return r.find(func(n records.Node) bool { return bytes.Equal(n.LinkKey, key) })
}

// NodeWithToken returns a node by the sum of its join token.
func (r *Records) NodeWithToken(_ context.Context, sum []byte) (records.Node, error) {
	return r.find(func(n records.Node) bool { return bytes.Equal(n.TokenSum, sum) })
}

// NextNode counts from 1.
func (r *Records) NextNode(context.Context, string) (int, error) {
	err := r.write(func() { r.made++ })
	return r.made, err
}

// PutNode changes neither a link key nor an existing node's pod range and token.
func (r *Records) PutNode(_ context.Context, n records.Node) error {
	return r.write(func() {
		if at := slices.IndexFunc(r.all, named(n.Instance, n.Name)); at >= 0 {
			n.LinkKey, n.PodRange, n.TokenSum = r.all[at].LinkKey, r.all[at].PodRange, r.all[at].TokenSum
			r.all[at] = n
		} else {
			n.LinkKey = nil
			r.all = append(r.all, n)
		}
	})
}

// BindNode sets a link key once.
func (r *Records) BindNode(_ context.Context, n records.Node, key []byte) (bound bool, err error) {
	err = r.write(func() {
		at := slices.IndexFunc(r.all, named(n.Instance, n.Name))
		if bound = at >= 0 && (r.all[at].LinkKey == nil || bytes.Equal(r.all[at].LinkKey, key)); bound {
			r.all[at].LinkKey = key
		}
	})
	return bound, err
}

// MoveNodes moves the nodes that have joined or have a token.
func (r *Records) MoveNodes(_ context.Context, from, to string) error {
	return r.write(func() {
		for i, n := range r.all {
			if n.Instance == from && (n.LinkKey != nil || n.TokenSum != nil) {
				r.all[i].Instance = to
			}
		}
	})
}

// DropNode deletes a record.
func (r *Records) DropNode(_ context.Context, instance, name string) error {
	return r.write(func() { r.all = slices.DeleteFunc(r.all, named(instance, name)) })
}

// DropInstance deletes all records of an instance, as the end of its data does.
func (r *Records) DropInstance(instance string) {
	r.all = slices.DeleteFunc(r.all, func(n records.Node) bool { return n.Instance == instance })
}

// Denied reports whether an account is the revoked one.
func (r *Records) Denied(_ context.Context, account string) (bool, error) {
	return account == r.Revoked, nil
}
