// Bundle copies programs to ROOT/bin and all that they load to ROOT/lib, and binds them to those copies, which they
// will look for in the directory HOME: bundle LIBRARIES ROOT HOME PROGRAM...
//
// A PROGRAM that ends in .so is an extension that a program opens by itself. It keeps its path below LIBRARIES.
//
// patchelf is made for this, but 0.14 breaks a note that Linux checks on aarch64, and 0.18 gives containerd
// overlapping segments on x86_64.
package main

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) < 5 {
		log.Fatal("usage: bundle LIBRARIES ROOT HOME PROGRAM...")
	}
	b := bundle{libraries: os.Args[1], root: os.Args[2], home: os.Args[3]}
	for _, program := range os.Args[4:] {
		add := b.addProgram
		if filepath.Ext(program) == ".so" {
			add = b.addExtension
		}
		if err := add(program); err != nil {
			log.Fatalf("bundle %s: %v", program, err)
		}
	}
}

type bundle struct{ libraries, root, home string }

func (b bundle) addProgram(path string) error {
	program, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if err := b.addNeeds(program); err != nil {
		return err
	}
	program, loader, err := rebind(program, b.home)
	if err != nil {
		return err
	}
	return errors.Join(b.addLibrary(loader), os.WriteFile(filepath.Join(b.root, "bin", filepath.Base(path)), program, 0o755))
}

func (b bundle) addExtension(path string) error {
	name, err := filepath.Rel(b.libraries, path)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Join(b.root, "lib", filepath.Dir(name)), 0o755); err != nil {
		return err
	}
	return b.addLibrary(name)
}

func (b bundle) addLibrary(name string) error {
	to := filepath.Join(b.root, "lib", name)
	if _, err := os.Stat(to); err == nil {
		return nil
	}
	library, err := os.ReadFile(filepath.Join(b.libraries, name))
	if err != nil {
		return fmt.Errorf("%w: add the package with that library to image/node/build.sh", err)
	}
	if err := os.WriteFile(to, library, 0o755); err != nil {
		return err
	}
	return b.addNeeds(library)
}

func (b bundle) addNeeds(content []byte) error {
	file, err := elf.NewFile(bytes.NewReader(content))
	if err != nil {
		return err
	}
	needed, err := file.ImportedLibraries()
	for _, name := range needed {
		err = errors.Join(err, b.addLibrary(name))
	}
	return err
}
