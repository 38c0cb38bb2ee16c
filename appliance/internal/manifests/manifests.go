// Package manifests reads and checks the YAML that a new cluster begins with, and applies it. It builds everywhere.
package manifests

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	yamlv2 "go.yaml.in/yaml/v2"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/yaml"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/internal/bounded"
)

// Separator goes between two pieces of YAML.
const Separator = "\n---\n"

var errEmpty = errors.New("it has no object: check the command that wrote it")

// VaultPath returns where the appliance's vault keeps the manifests that a cluster's annotation names.
func VaultPath(id string) string { return "manifests/" + id }

// Read returns a file, or a directory's YAML and JSON files in the order of their names.
func Read(path string) (string, error) {
	paths := []string{path}
	if entries, notDir := os.ReadDir(path); notDir == nil {
		paths = nil
		for _, entry := range entries {
			if !entry.IsDir() && slices.Contains([]string{".yaml", ".yml", ".json"}, strings.ToLower(filepath.Ext(entry.Name()))) {
				paths = append(paths, filepath.Join(path, entry.Name()))
			}
		}
		if paths == nil {
			return "", fmt.Errorf("%s has no file that ends in .yaml, .yml or .json", path)
		}
	}
	var all []string
	for _, path := range paths {
		content, err := bounded.ReadFile(path, api.MaxManifests)
		if err != nil {
			return "", err
		}
		// One empty file among others is usual, from a template that is turned off.
		text, err := Decode(content)
		if err == nil {
			all = append(all, text)
		} else if !errors.Is(err, errEmpty) {
			return "", fmt.Errorf("%s: %w", path, err)
		}
	}
	if all == nil {
		return "", fmt.Errorf("%s: %w", path, errEmpty)
	}
	return strings.Join(all, Separator), nil
}

// Decode returns a file's content as text, if that is manifests.
func Decode(content []byte) (string, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), content)
	if err != nil {
		return "", err
	}
	objects, err := Parse(string(text))
	if err == nil && len(objects) == 0 {
		err = errEmpty
	}
	return string(text), err
}

// Parse returns the objects in the order in which they can be applied. It refuses a field that a built-in kind lacks.
// Its errors quote no value, since that may be a Secret's.
func Parse(text string) (objects []*unstructured.Unstructured, err error) {
	if len(text) > api.MaxManifests {
		return nil, fmt.Errorf("the manifests have more than %d MiB: apply the rest with kubectl", api.MaxManifests>>20)
	}
	// Kubernetes' own reader splits only at "\n---", and loses a document that begins otherwise. This is the parser below it.
	documents := yamlv2.NewDecoder(strings.NewReader(text))
	documents.SetStrict(true)
	for number := 1; ; number++ {
		document, err := nextAsJSON(documents)
		if errors.Is(err, io.EOF) {
			break
		}
		if err == nil && string(document) != "null" {
			objects, err = appendObjects(objects, document)
		}
		if err != nil {
			return nil, fmt.Errorf("document %d of the manifests: %w", number, err)
		}
	}
	rank := func(o *unstructured.Unstructured) int {
		return -slices.Index([]string{"Secret", "ConfigMap", "ServiceAccount", definitionKind, "Namespace"}, o.GetKind())
	}
	slices.SortStableFunc(objects, func(a, b *unstructured.Unstructured) int { return rank(a) - rank(b) })
	return objects, nil
}

func nextAsJSON(documents *yamlv2.Decoder) ([]byte, error) {
	var value any
	if err := documents.Decode(&value); err != nil {
		return nil, err
	}
	alone, err := yamlv2.Marshal(value)
	if err != nil {
		return nil, err
	}
	return yaml.YAMLToJSON(alone)
}

const definitionKind = "CustomResourceDefinition"

func appendObjects(objects []*unstructured.Unstructured, document []byte) (_ []*unstructured.Unstructured, err error) {
	var head struct {
		APIVersion, Kind string
		Metadata         struct{ Name string }
		Items            []json.RawMessage
	}
	if json.Unmarshal(document, &head) != nil || head.APIVersion == "" || head.Kind == "" {
		return nil, errors.New("expected an object with an apiVersion and a kind, both strings")
	}
	if strings.HasSuffix(head.Kind, "List") && head.Items != nil {
		for i := 0; i < len(head.Items) && err == nil; i++ {
			objects, err = appendObjects(objects, head.Items[i])
		}
		return objects, err
	}
	object := new(unstructured.Unstructured)
	if head.Metadata.Name == "" || object.UnmarshalJSON(document) != nil {
		return nil, fmt.Errorf("a %.63s needs a metadata.name", head.Kind)
	}
	_, _, err = serializer.NewCodecFactory(scheme.Scheme, serializer.EnableStrict).UniversalDeserializer().Decode(document, nil, nil)
	if err != nil && !runtime.IsNotRegisteredError(err) {
		return nil, fmt.Errorf("%s: %w", nameOf(object), err)
	}
	return append(objects, object), nil
}

func nameOf(o *unstructured.Unstructured) string {
	return fmt.Sprintf("%.63s %.253s", o.GetKind(), o.GetName())
}

// CheckKinds refuses an object whose kind is neither built in nor defined by another of them.
func CheckKinds(objects []*unstructured.Unstructured) error {
	known := map[schema.GroupKind]bool{{Group: "apiextensions.k8s.io", Kind: definitionKind}: true, {Group: "apiregistration.k8s.io", Kind: "APIService"}: true}
	for _, o := range objects {
		kind := o.GroupVersionKind()
		if kind.Kind == definitionKind {
			group, _, _ := unstructured.NestedString(o.Object, "spec", "group")
			name, _, _ := unstructured.NestedString(o.Object, "spec", "names", "kind")
			known[schema.GroupKind{Group: group, Kind: name}] = true
		}
		// A cluster with a vault has ExternalSecrets.
		if !known[kind.GroupKind()] && !scheme.Scheme.Recognizes(kind) && kind.Group != "external-secrets.io" {
			return fmt.Errorf("%s: there is no such kind in %.100s: correct it, or add its CustomResourceDefinition", nameOf(o), o.GetAPIVersion())
		}
	}
	return nil
}
